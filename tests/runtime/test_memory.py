"""No request holds up another, and memory that waits is bounded and counted."""

import sys
import threading

import mlx.core as mx
import pytest

from minicpm_edge import ContextError, Stream
from minicpm_edge.checkpoint.memory import context_limit, physical_memory
from minicpm_edge.runtime import loaded_models
from minicpm_edge.runtime.threads import DISK_THREAD, MLX_THREAD
from minicpm_edge.text.vocabulary import Vocabulary
from tests.pairs import after_each_round, at_once, inside
from tests.terminal import run


def test_a_slow_compile_holds_up_no_other_request(engine, monkeypatch):
    gate, compile_now = threading.Event(), Vocabulary._compile
    monkeypatch.setattr(Vocabulary, "_compile", lambda *arguments: gate.wait(60) and compile_now(*arguments))
    slow = engine.stream("Go", regex="ab")
    assert (len(engine.generate("Go", max_tokens=2).tokens), slow.reply) == (2, None)
    gate.set()
    assert slow.wait().text == "ab"


def test_contexts_that_wait_for_a_slow_disk_are_few_and_counted(babbler, tmp_path):
    one = 512 * 2048
    with babbler.load(prompt_cache=tmp_path / "cache", cache_bytes=4 * one) as engine:
        DISK_THREAD.post((gate := threading.Event()).wait)
        for n in range(12):
            engine.generate([20 + n] * 400, max_tokens=1)
        waiting, held = (
            inside(engine, lambda scheduler: len(scheduler.models.stores[tmp_path / "cache"].waiting)),
            engine.memory().caches,
        )
        gate.set()
    assert (waiting, held) == (2, 6 * one)


def test_spare_buffers_level_off_where_mlx_would_keep_them_all(engine, monkeypatch):
    def most_spare(bound, first):
        monkeypatch.setattr(loaded_models, "SPARE_BUFFER_BYTES", bound)
        seen = []
        after_each_round(monkeypatch, lambda: seen.append(mx.get_cache_memory()))
        list(map(Stream.wait, at_once(engine, [([first + n] * (40 + 23 * n), {"max_tokens": 3}) for n in range(24)])))
        return max(seen)

    cap = MLX_THREAD.call(lambda: mx.set_cache_limit(2**40))
    try:
        assert most_spare(2_000_000, 20) < most_spare(2**40, 60) / 2
    finally:
        MLX_THREAD.call(lambda: mx.set_cache_limit(cap))


def test_a_step_that_runs_ahead_starts_nothing_early(babbler, mlx_kernels, monkeypatch):
    def launches(max_tokens):
        counted = []
        monkeypatch.setattr(mx, "async_eval", lambda *arrays: counted.append(launch(*arrays)))
        engine.generate([20 + max_tokens], max_tokens=max_tokens, schedule="off")
        inside(engine, lambda scheduler: None)  # The context is put away just after the reply is handed over.
        return len(counted)

    launch = mx.async_eval
    with babbler.load(precision="native") as engine:
        assert launches(30) - launches(10) == 2 * 20  # the last step's choice, and the whole of the next


def test_a_workers_failure_is_reported_and_the_worker_goes_on(monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: reported.append(failure.exc_type))
    DISK_THREAD.post(lambda: 1 / 0)
    assert DISK_THREAD.call(lambda: reported) == [ZeroDivisionError]


def test_advice_on_a_long_prompt_can_work_and_tools_past_the_context_are_not_compiled(babbler):
    with babbler.load(max_context=8192) as engine:
        longest = engine._session.pair.target.config.max_position_embeddings
        for length, advice in ((9000, "raise `max_context`"), (longest + 1, "in parts")):
            with pytest.raises(ContextError, match=advice):
                engine.generate("x" * length)
        with pytest.raises(ContextError):
            engine.generate("Go", tools=[{"name": f"f{n}", "strict": True} for n in range(10_000)])


@pytest.mark.parametrize(
    ("group", "file"), [("0::/pods/mine", "pods/memory.max"), ("3:memory:/docker/a", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_is_the_memory_and_the_context_fits_in_it(tmp_path, group, file):
    for name, text in ("proc/self/cgroup", group), (f"sys/fs/cgroup/{file}", "600000000\n"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert physical_memory(tmp_path) == 600_000_000
    assert context_limit(None, 131072, 50_000_000, 48_000, physical_memory(tmp_path)) == 1024


def test_float32_is_not_rounded_to_tf32(monkeypatch):
    monkeypatch.delenv("MLX_ENABLE_TF32")
    program = "import os, minicpm_edge.kernels.matrix; print(os.environ['MLX_ENABLE_TF32'])"
    assert run("-c", program, command=[sys.executable]).stdout == "0\n"
