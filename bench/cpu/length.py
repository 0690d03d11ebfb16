"""What a long context costs, on six layers of MiniCPM5's shapes and a head in proportion."""

import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import click
import mlx.core as mx

from bench.common import out_flag, publish
from bench.cpu.limits import measure_limits
from bench.synthetic import target_values, write_model
from minicpm_edge.benchmark.arms import in_rotating_order
from minicpm_edge.benchmark.probes import read_alone
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.passes import Feed, run_target
from minicpm_edge.kernels.choice import choose_kernels

_LAYERS, _VOCABULARY, _CHUNK = 6, 18_688, 256
_LENGTHS = (512, 8192, 16384)


def _pass_seconds(context: Context, rows: int, wanted: int) -> float:
    began = perf_counter()
    (output,) = run_target([Feed(context, mx.arange(rows), wanted)])
    mx.eval(output.logits, context.buffers)
    return perf_counter() - began


def _read_prompt(long: Context) -> tuple[dict[int, Context], list[float], float]:
    """Gives a context of each length, each chunk's time over that of an early chunk, and the early chunks' time.

    The early chunk is timed right after the other, so that the machine's drift cancels.
    """
    short, contexts, ratios, early = Context(long.target, None), {}, [], []
    long.reserve(max(_LENGTHS) + _CHUNK)
    read_alone(short, list(range(_CHUNK)))
    while long.length < max(_LENGTHS):
        began = perf_counter()
        mx.eval(read_alone(long, [token * 31 % _VOCABULARY for token in range(long.length, long.length + _CHUNK)]))
        middle = perf_counter()
        short.rewind(_CHUNK // 2)  # On average, a chunk of the shortest prompt has this many tokens before it.
        mx.eval(read_alone(short, list(range(_CHUNK))))
        early.append(perf_counter() - middle)
        ratios.append((middle - began) / early[-1])
        if long.length in _LENGTHS:
            contexts[long.length] = long.fork(long.length, long.length + _CHUNK)
    return contexts, ratios, median(early)


@click.command()
@click.option("--repeats", type=click.IntRange(1), default=60, show_default=True)
@out_flag
def length(repeats: int, out: Path | None) -> None:
    """Time passes and prompts at 512, 8,192 and 16,384 tokens, at 8 bits."""
    config = target_values(
        num_hidden_layers=_LAYERS, vocab_size=_VOCABULARY, quantization={"group_size": 64, "bits": 8}
    )
    kernels = choose_kernels(None, False, partial(click.echo, err=True), lambda job: job())
    with tempfile.TemporaryDirectory() as scratch:
        pair = fetch_pair(write_model(Path(scratch), config), "none", None, HubSettings(), lambda step: None)
        contexts, chunks, early = _read_prompt(Context(pair.build(kernels, draft_bits=4)[0], None))
    cells = []
    for what, rows in (("a plain step", 1), ("a pass of eight rows", 8)):
        seconds = defaultdict[str, list[float]](list)
        for trial in range(repeats):
            for name, context in in_rotating_order({str(n): context for n, context in contexts.items()}, trial):
                seconds[name].append(_pass_seconds(context, rows, rows))
        short, *longer = seconds.values()
        ratios = [median(a / b for a, b in zip(own, short, strict=True)) for own in longer]
        cells.append([what, f"{median(short) * 1000:.1f}", *(f"{ratio:.2f}x" for ratio in ratios)])
    whole_prompts = [f"{mean(chunks[: tokens // _CHUNK]):.2f}x" for tokens in _LENGTHS[1:]]
    cells.append(["a prompt, for each token", f"{early / _CHUNK * 1000:.2f}", *whole_prompts])
    # The last layer's few rows are left out, as is the head.
    layer = (pair.target.parameters - 2 * _VOCABULARY * config["hidden_size"]) / _LAYERS
    rate, peak = layer * (_LAYERS - 1) * _CHUNK / early, measure_limits().multiply_adds
    note = f"A short prefill does {rate / 1e9:.0f} billion multiply-adds a second, {rate / peak:.0%} of a bare loop's."
    header = ["what", *(f"at {tokens:,}" + ", ms" * (tokens == _LENGTHS[0]) for tokens in _LENGTHS)]
    publish("length", [ResultTable(f"By the length of the context, kernels: {kernels.name}", header, cells, note)], out)
