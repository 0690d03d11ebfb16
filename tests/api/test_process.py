"""Nothing that an app ordinarily does can hang an engine."""

import gc
import inspect
import sys

import mlx.core as mx
import pytest

from minicpm_edge import ModelError
from minicpm_edge.runtime.threads import MLX_THREAD
from tests.terminal import run


def test_an_interrupt_at_any_call_leaves_the_chat_usable(scripted):
    with scripted(["Yes."]).load(draft="none") as engine:
        chat, interrupted = engine.chat(), True
        for at in range(1, 10_000):
            left = at

            def trace(frame, event, argument):
                nonlocal left
                # What an interrupt does inside a finalizer, a generator's too, is only to be printed.
                if (
                    frame.f_back and "__del__" in (frame.f_code.co_name, frame.f_back.f_code.co_name)
                ) or frame.f_code.co_flags & inspect.CO_GENERATOR:
                    return
                left -= "minicpm_edge/api" in frame.f_code.co_filename or "runtime" in frame.f_code.co_filename
                if not left:
                    raise KeyboardInterrupt

            sys.settrace(trace)
            try:
                chat.send("Go")
                interrupted = False
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert chat.send("Again").text == "Yes."
            chat.messages = []
            if not interrupted:
                break
    assert at > 30


@pytest.mark.local
def test_a_finalizer_may_close_an_engine_on_the_mlx_thread(babbler, engine):
    class Holder:
        def __del__(self):
            other.close()

    other, cycle = babbler.load(), Holder()
    cycle.itself = cycle
    with engine.stream("Go", max_tokens=20) as stream:
        gc.disable()
        del cycle
        MLX_THREAD.call(gc.collect)
        gc.enable()
        assert len(list(stream)[-1].reply.tokens) == 20
    assert other.memory().weights == 0


@pytest.mark.local
def test_a_forked_child_is_told_to_spawn(babbler):
    program = f"""
import os, sys, minicpm_edge as m
engine = m.Engine.load({str(babbler.target)!r})
engine.generate("Go", max_tokens=1)
if not os.fork():
    for call in (lambda: engine.generate("Go"), lambda: m.Engine.load({str(babbler.target)!r}), engine.memory):
        try:
            call()
        except m.Error as error:
            print("spawn" in str(error), flush=True)
    engine.close()
    os._exit(0)
os.wait()
print(len(engine.generate("Go", max_tokens=2).tokens))
"""
    assert run("-c", program, command=[sys.executable]).stdout.split() == ["True"] * 3 + ["2"]


@pytest.mark.parametrize(("name", "row"), [("model.norm.weight", 5), ("model.embed_tokens.weight", 270)])
def test_logits_that_are_not_finite_are_an_error(scripted, name, row):
    pair = scripted(["a", "b", "c"])
    arrays = mx.load(str(pair.target / "model.safetensors"))
    arrays[name][row] = float("nan")
    mx.eval(arrays)
    mx.save_safetensors(str(pair.target / "model.safetensors"), arrays)
    with pair.load() as engine:
        for options in ({"schedule": "off"}, {"schedule": "fixed"}, {"temperature": 1, "top_p": 0.9}):
            with pytest.raises(ModelError, match="not finite"):
                engine.generate("Go", **options)


def test_unloading_gives_all_back_and_the_next_request_loads_again(engine):
    before = engine.generate("Go", max_tokens=5).tokens
    held, active = engine.memory(), mx.get_active_memory()
    engine.unload()
    assert held.weights > 0
    assert held.caches > 0
    assert vars(engine.memory()) == {"weights": 0, "caches": 0}
    assert mx.get_active_memory() < active - held.weights - held.caches + 1000
    with engine.stream("Go", max_tokens=30) as stream:
        events = iter(stream)
        next(events)
        engine.unload()
        assert list(events)[-1].reply.tokens[:5] == before
    assert engine.memory().weights == 0
