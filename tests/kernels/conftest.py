import sys

import pytest

from minicpm_edge.kernels.choice import choose_kernels
from minicpm_edge.kernels.cpu.cores import thread_count
from minicpm_edge.kernels.cpu.kernels import CpuKernels

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def cpu():
    kernels = choose_kernels(None, False, print, lambda job: job())
    assert isinstance(kernels, CpuKernels), kernels.fallback
    return kernels


@pytest.fixture(scope="module")
def set_threads(cpu):
    yield cpu.set_threads
    cpu.set_threads(thread_count())
