"""Measurements made directly on the target, outside the loop. All of this runs on the MLX thread."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import mlx.core as mx

from minicpm_edge.benchmark.arms import Task
from minicpm_edge.decoding.context import Context, SegmentOutput
from minicpm_edge.decoding.passes import Feed, run_target
from minicpm_edge.decoding.planning.costs import WIDTHS
from minicpm_edge.decoding.sampling.rejection import filtered_probabilities
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.cpu.kernels import CpuKernels
from minicpm_edge.models.target import Target
from minicpm_edge.prefixes import common_prefix

_NEAR_TIE_STEPS = 4
_WIDTHS = WIDTHS[: WIDTHS.index(32) + 1]


def run_alone(context: Context, tokens: list[int]) -> SegmentOutput:
    """Runs one pass, with logits for every row."""
    return run_target([Feed(context, mx.array(tokens), len(tokens))])[0]


def read_alone(context: Context, tokens: list[int]) -> mx.array:
    """Adds tokens to the context, and returns the last one's [1, vocab] logits."""
    context.reserve(context.length + len(tokens))
    while True:
        size = context.target.kernels.largest_chunk(context.length)
        chunk, tokens = tokens[:size], tokens[size:]
        (output,) = run_target([Feed(context, mx.array(chunk), wanted=int(not tokens))])
        context.keep(output, chunk)
        mx.eval(context.buffers)
        if output.logits is not None:
            return output.logits


def _context_after(target: Target, tokens: list[int]) -> tuple[Context, mx.array]:
    context = Context(target, None)
    return context, read_alone(context, tokens).astype(mx.float32)


def near_tie_width(logit: float) -> float:
    """Four bfloat16 steps at this size: 0.5 near 20."""
    return _NEAR_TIE_STEPS * 2.0 ** (math.floor(math.log2(max(abs(logit), 1.0))) - 7)


def first_difference(target: Target, task: Task, one: list[int], other: list[int]) -> dict[str, Any] | None:
    """Where two replies to a task first differ, and whether rounding explains that."""
    at = common_prefix(one, other)
    if at == min(len(one), len(other)):
        return None
    tokens, settings = [one[at], other[at]], task.sampling
    _, logits = _context_after(target, task.prompt + one[:at])
    sampler = Sampler(target.kernels, settings, task.seed, logits.shape[-1], one[:at])
    width = near_tie_width(max(abs(float(logits[0, token])) for token in tokens))
    scores, at_edge = sampler.processed(logits), False
    if not settings.greedy:
        scores = scores + settings.temperature * sampler.noise.rows(len(task.prompt) + at, 1)
        for token in tokens:
            nudge = mx.where(mx.arange(logits.shape[-1]) == token, width, 0)
            chances = filtered_probabilities(sampler, mx.concatenate([logits + nudge, logits - nudge]))
            at_edge |= float(chances[0, token]) > 0 == float(chances[1, token])
    gap = abs(float(scores[0, tokens[0]] - scores[0, tokens[1]]))
    return {"at": at, "tokens": tokens, "gap": round(gap, 4), "near_tie": gap <= width or at_edge}


def pass_seconds(target: Target, prompt: list[int], widths: Sequence[int] = _WIDTHS) -> dict[str, float]:
    """One pass of each width after this prompt. Widths take turns, since a warm GPU is slower."""
    context, logits = _context_after(target, prompt)
    mx.eval(logits)
    seconds = {}
    for rows in widths:
        began = perf_counter()
        mx.eval(run_alone(context, (prompt * rows)[:rows]).logits)
        seconds[str(rows)] = perf_counter() - began
    return seconds


def pass_seconds_on(threads: int, target: Target, prompt: list[int]) -> dict[str, float]:
    """A plain step, a full round's pass and a chunk of a prompt, on this many of the CPU kernels' threads."""
    kernels = target.kernels
    assert isinstance(kernels, CpuKernels)
    kernels.set_threads(threads)
    try:
        return pass_seconds(target, prompt, (1, 8, 64))
    finally:
        kernels.set_threads(kernels.threads or 1)


def all_logits(target: Target, tokens: list[int]) -> mx.array:
    logits = run_alone(Context(target, None), tokens).logits
    assert logits is not None
    return logits.astype(mx.float32)
