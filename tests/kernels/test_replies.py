"""Whole engines on the CPU kernels."""

import sys

import mlx.core as mx
import pytest

from minicpm_edge import ModelError
from minicpm_edge.kernels.cpu.cores import thread_count
from tests.pairs import SwingingCosts, at_once, empty_caches, random_pair, use_costs
from tests.terminal import run

# Past two spans of attention, and long enough for the cache on disk.
PROMPT = [20 + n * n % 200 for n in range(300)]


@pytest.fixture(scope="module", params=[4, 8, 16])
def pair(request, tmp_path_factory):
    packing = {"quantization": {"group_size": 64, "bits": request.param}} if request.param < 16 else {}
    return random_pair(tmp_path_factory.mktemp("pair"), **packing)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2}])
def test_one_seed_gives_the_same_bits_however_the_passes_fall(pair, sampling, set_threads, tmp_path):
    options = sampling | {"max_tokens": 40, "seed": 3, "logprobs": 2}

    def write(engine, schedule, cold=True):
        if cold:
            empty_caches(engine)
        return engine.generate(PROMPT, schedule=schedule, **options)

    with pair.load(precision=None) as engine:
        use_costs(engine, SwingingCosts())
        plain, fixed, auto, warm = *(write(engine, s) for s in ("off", "fixed", "auto")), write(engine, "auto", False)
        others = [(PROMPT[:n], {"max_tokens": n % 50, "temperature": 1}) for n in (7, 140, 290)]
        empty_caches(engine)
        in_a_batch = [stream.wait() for stream in at_once(engine, [*others, (PROMPT, options)])][-1]
        by_threads = [set_threads(count) or write(engine, "fixed") for count in (1, 5, thread_count())]
    for _ in range(2):
        with pair.load(precision=None, prompt_cache=tmp_path) as engine:
            from_disk = write(engine, "auto", cold=False)
    assert all(
        (
            fixed.stats.drafted_tokens,
            auto.stats.accepted_tokens,
            warm.stats.cached_tokens,
            from_disk.stats.cached_tokens,
        )
    )
    assert len(plain.logprobs) == 40
    for reply in (fixed, auto, warm, in_a_batch, from_disk, *by_threads):
        assert (reply.tokens, reply.logprobs) == (plain.tokens, plain.logprobs)


@pytest.mark.parametrize("module", ["model.layers.1.self_attn.k_proj", "model.layers.0.mlp.up_proj", "lm_head"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_is_an_error(pair, tmp_path, module, value):
    damaged = pair.copy(tmp_path)
    arrays = mx.load(str(damaged.target / "model.safetensors"))
    arrays.get(f"{module}.scales", arrays[f"{module}.weight"])[5] = value
    mx.eval(arrays)
    mx.save_safetensors(str(damaged.target / "model.safetensors"), arrays)
    with damaged.load(precision=None) as engine:
        for options in ({"schedule": "off"}, {"schedule": "fixed", "temperature": 1, "top_p": 0.9}):
            with pytest.raises(ModelError, match=r'not finite.*precision="float32"'):
                engine.generate("Go", max_tokens=5, **options)


@pytest.mark.parametrize("precision", ["native", "float32"])
@pytest.mark.long
def test_an_app_may_fork_while_a_reply_is_being_written(tmp_path, monkeypatch, precision):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    wide = random_pair(tmp_path, hidden_size=256, intermediate_size=1024)
    program = f"""
import faulthandler, os, minicpm_edge as m
faulthandler.dump_traceback_later(120, exit=True)
engine = m.Engine.load({str(wide.target)!r}, precision={precision!r})
for start in range(20, 26):
    stream = engine.stream([start] * 500, max_tokens=4)
    for _ in range(20):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    print(len(list(stream)[-1].reply.tokens))
"""
    assert run("-c", program, command=[sys.executable]).stdout.split() == ["4"] * 6
