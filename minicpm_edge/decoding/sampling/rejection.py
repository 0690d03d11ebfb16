"""Rejection sampling: accept a drafted token with chance min(1, p/q), or else draw from what is left."""

from collections.abc import Sequence

import mlx.core as mx

from minicpm_edge.decoding.sampling.noise import random_key
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.interface import Choice
from minicpm_edge.kernels.mlx_ops.sampling import above_min_p, scores_of


def filtered_probabilities(sampler: Sampler, logits: mx.array, drafted: Sequence[int] = ()) -> mx.array:
    """[rows, vocab]. Rejection sampling needs the whole top-p set, so this sorts the vocabulary."""
    scores = scores_of(sampler.processed(logits, drafted), sampler.settings)
    kept = above_min_p(scores, sampler.settings.min_p)
    if sampler.settings.top_p < 1:
        descending = -mx.sort(-scores, axis=-1)
        mass_above = mx.cumsum(mx.softmax(descending, axis=-1), axis=-1, inclusive=False)
        last = mx.where(mass_above < sampler.settings.top_p, descending, mx.inf).min(axis=-1, keepdims=True)
        kept = mx.where(scores >= last, kept, -mx.inf)
    return mx.softmax(kept, axis=-1)


def accept_or_redraw(sampler: Sampler, logits: mx.array, position: int, tokens: Sequence[int], q: mx.array) -> Choice:
    """p is the target's distribution, and q is the draft's.

    A row's token is the drafted one if that is accepted. So the verifier reads the result as it does under coupled
    sampling.
    """
    p, q = filtered_probabilities(sampler, logits, tokens), q[: len(tokens)]
    drafted = mx.array(list(tokens), mx.uint32)[:, None]
    chance = mx.random.uniform(shape=drafted.shape, key=random_key(sampler.seed, "accept", position))
    accepted = chance * mx.take_along_axis(q, drafted, axis=1) < mx.take_along_axis(p[:-1], drafted, axis=1)
    # If rounding makes p - q zero everywhere, the tiny multiple of p makes the draw come from p.
    left = mx.concatenate([mx.maximum(p[:-1] - q, p[:-1] * 1e-20), p[-1:]])
    redrawn = mx.argmax(mx.log(left) + sampler.noise.rows(position, p.shape[0]), axis=-1)
    return Choice(mx.concatenate([mx.where(accepted[:, 0], drafted[:, 0], redrawn[:-1]), redrawn[-1:]]))
