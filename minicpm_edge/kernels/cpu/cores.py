"""How many threads are worth running."""

import os
from pathlib import Path

from minicpm_edge.errors import InputError
from minicpm_edge.files.control_groups import cpu_quotas, words_of

# A job ends with its last task, so a core with less than this part of the fastest one's speed delays more than it adds.
_SLOWEST = 0.55


def _fast_cpus(folders: list[Path]) -> list[Path]:
    """The kernel's own rating of each is the best guide. Not every machine has one, and then the clock rate is used."""
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = ["".join(words_of(folder / name)) for folder in folders]
        if all(map(str.isdecimal, speeds)):
            least = _SLOWEST * max(map(int, speeds))
            return [folder for folder, speed in zip(folders, speeds, strict=True) if int(speed) >= least]
    return folders


def thread_count(root: Path = Path("/")) -> int:
    """One for each fast core that we may use. A core's second hardware thread has no multipliers of its own."""
    if asked := os.environ.get("MINICPM_EDGE_THREADS"):
        if not asked.isdecimal() or not 1 <= int(asked) <= 256:
            raise InputError(f"MINICPM_EDGE_THREADS is {asked!r}. Set it to a number from 1 to 256, or unset it.")
        return int(asked)
    cpus = _fast_cpus([root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)])
    cores = {"".join(words_of(cpu / "topology/thread_siblings_list")) or cpu for cpu in cpus}
    # Threads that use more than a quota are all stopped for the rest of its period, so a fraction is dropped.
    return max(1, int(min([len(cores), *cpu_quotas(root)])))
