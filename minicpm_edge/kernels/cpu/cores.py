"""How many threads are worth running."""

import math
import os
from pathlib import Path

from minicpm_edge.errors import InputError
from minicpm_edge.files.control_groups import cpu_quotas, words_of


def thread_count(root: Path = Path("/")) -> int:
    """One for each core that we may use. A core's second hardware thread has no multipliers of its own."""
    if asked := os.environ.get("MINICPM_EDGE_THREADS"):
        if not asked.isdecimal() or not 1 <= int(asked) <= 256:
            raise InputError(f"MINICPM_EDGE_THREADS is {asked!r}. Set it to a number from 1 to 256, or unset it.")
        return int(asked)
    cpus = root / "sys/devices/system/cpu"
    cores = {
        "".join(words_of(cpus / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in os.sched_getaffinity(0)
    }
    return math.ceil(min([len(cores), *cpu_quotas(root)]))
