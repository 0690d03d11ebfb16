"""One draft pass, read once: every path through a few hundred candidates a row."""

import mlx.core as mx
import numpy as np

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.tree import Lattice
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.decoding.sampling.sampler import Sampler


def group_maxima(scores: mx.array, groups: int) -> mx.array:
    """[rows, groups] ids of high scores, with no sort. Common tokens have neighbouring ids, so groups stride."""
    rows, vocab_size = scores.shape
    groups = min(groups, vocab_size)
    if vocab_size % groups:
        scores = mx.pad(scores, [(0, 0), (0, -vocab_size % groups)], constant_values=-mx.inf)
    return mx.argmax(scores.reshape(rows, -1, groups), axis=1) * groups + mx.arange(groups, dtype=mx.uint32)


def start_lattice(context: Context, anchor: int, sampler: Sampler, tuning: Tuning) -> list[mx.array]:
    """Set the draft running, for `read_lattice` to wait on."""
    draft = context.draft
    assert draft
    hidden = context.draft_block(anchor, tuning.window)
    logits = (draft.rough_head or draft.lm_head)(hidden)
    noise = None
    if not sampler.settings.greedy:
        # Weaker noise ranks the tokens as sharper logits would.
        scale = sampler.settings.temperature / tuning.sharpness
        noise = sampler.noise.rows(context.length + 1, hidden.shape[0]) * scale
    candidates = group_maxima(logits if noise is None else logits + noise, tuning.candidates)
    if draft.rough_head:
        base = (draft.lm_head.rows(candidates) @ hidden[:, :, None])[:, :, 0].astype(mx.float32)
    else:
        base = mx.take_along_axis(logits, candidates, axis=1).astype(mx.float32)
    if noise is not None:
        base = base + mx.take_along_axis(noise, candidates, axis=1)
    before = mx.concatenate([mx.full((1, candidates.shape[1]), anchor, mx.uint32), candidates[:-1]])
    previous = draft.markov_w1.rows(before).astype(mx.float32)  # [block, candidates, rank]
    markov = previous @ draft.markov_w2.rows(candidates).astype(mx.float32).swapaxes(1, 2)
    arrays = [candidates, base, markov, draft.confidence(hidden, previous)]
    mx.async_eval(arrays)
    return arrays


def read_lattice(arrays: list[mx.array]) -> Lattice:
    mx.eval(arrays)
    return Lattice(*(np.asarray(array) for array in arrays))
