"""What this CPU can do at best, as limits.cpp measures it."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from minicpm_edge.kernels.cpu.build import FLAGS, SOURCES, architecture_flag, compiler
from minicpm_edge.kernels.cpu.cores import thread_count


class Limits(NamedTuple):
    """Each for a second."""

    bytes: float
    multiply_adds: float


def measure_limits() -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/limits", Path(__file__).with_suffix(".cpp")
        subprocess.run(
            [*compiler(), *FLAGS, architecture_flag("native"), "-O3", f"-I{SOURCES}", source, "-o", program], check=True
        )
        return Limits(*map(float, subprocess.check_output([program, str(thread_count())]).split()))
