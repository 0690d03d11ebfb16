"""python -m tests.kernels.strict_build: the C++ for each instruction set, with warnings as errors."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minicpm_edge.kernels.cpu.build import FLAGS, SOURCES, binding_flags, compiler, core_source

ROOT = Path(__file__).parents[2]
ARCHITECTURES = {
    "x86_64": ["x86-64", "haswell", "alderlake", "skylake-avx512", "cascadelake"],
    "aarch64": ["armv8-a", "armv8.2-a+dotprod"],
}


def check(source, *flags):
    strict = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{SOURCES}", "-xc++", "-"]
    return subprocess.run([*compiler(), *FLAGS, *flags, *strict], input=source, text=True).returncode


if __name__ == "__main__" and sys.platform == "linux":
    others = [SOURCES / "module.cpp", ROOT / "bench/cpu/limits.cpp", ROOT / "tests/kernels/exercise.cpp"]
    jobs = [(file.read_text(), *binding_flags()) for file in others]
    jobs += [(core_source(), f"-march={name}") for name in ARCHITECTURES[platform.machine()]]
    with ThreadPoolExecutor(2) as pool:
        sys.exit(max(pool.map(lambda job: check(*job), jobs)))
