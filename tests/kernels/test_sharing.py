"""Whether 16 threads would all have work, found by counting tasks. It needs no more cores than there are."""

import subprocess
from pathlib import Path

import pytest

from minicpm_edge.kernels.cpu.build import FLAGS, SOURCES, architecture_flag, compiler

pytestmark = pytest.mark.long
THREADS = 16


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    program, source = tmp_path_factory.mktemp("sharing") / "sharing", Path(__file__).with_name("sharing.cpp")
    subprocess.run(
        [*compiler(), *FLAGS, architecture_flag("native"), f"-I{SOURCES}", source, "-o", program], check=True
    )
    lines = subprocess.check_output([program], text=True, timeout=60).splitlines()
    return {name: [int(number) for number in numbers] for name, *numbers in map(str.split, lines)}


def test_a_slow_thread_holds_up_only_the_task_that_it_is_on(counts):
    assert counts["beside-slow-threads"][0] >= 128 - (THREADS - 1)


def test_each_product_has_several_tasks_for_each_thread(counts):
    assert min(counts["products"]) >= 4 * THREADS


@pytest.mark.parametrize("length", [2048, 8192])
def test_attention_has_work_for_every_thread(counts, length):
    assert min(counts[f"attention-{length}"]) >= THREADS


def test_at_a_short_context_it_has_too_unless_there_is_a_single_row(counts):
    one_row, *more_rows = counts["attention-512"]
    assert one_row == 4  # Each of them is 1% of the layer's multiply-adds.
    assert min(more_rows) >= THREADS
