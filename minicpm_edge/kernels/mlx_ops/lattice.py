"""The Markov head on every pair of candidates at once, which on a GPU is quicker than seven steps."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from minicpm_edge.kernels.interface import DraftHeads


def group_maxima(scores: mx.array, groups: int) -> mx.array:
    """[rows, groups] ids of high scores, found without sorting.

    Common tokens have neighbouring ids, so the groups are interleaved.
    """
    rows, vocab_size = scores.shape
    if vocab_size % groups:
        scores = mx.pad(scores, [(0, 0), (0, -vocab_size % groups)], constant_values=-mx.inf)
    return mx.argmax(scores.reshape(rows, -1, groups), axis=1) * groups + mx.array(np.arange(groups, dtype=np.uint32))


def lattice(
    heads: DraftHeads, hidden: mx.array, noise: mx.array | None, anchors: Sequence[int], width: int
) -> tuple[mx.array, mx.array, mx.array]:
    size = hidden.shape[0] // len(anchors)
    logits = (heads.rough_head or heads.lm_head)(hidden)
    candidates = group_maxima(logits if noise is None else logits + noise, width)
    if heads.rough_head:
        base = (heads.lm_head.rows(candidates) @ hidden[:, :, None])[:, :, 0].astype(mx.float32)
    else:
        base = mx.take_along_axis(logits, candidates, axis=1).astype(mx.float32)
    if noise is not None:
        base = base + mx.take_along_axis(noise, candidates, axis=1)
    before = []
    for index, anchor in enumerate(anchors):
        before += [mx.array(np.full((1, width), anchor, np.uint32)), candidates[index * size : (index + 1) * size - 1]]
    previous = heads.markov_w1.rows(mx.concatenate(before)).astype(mx.float32)
    previous = mx.pad(previous, [(0, 0), (0, 1), (0, 0)])  # [rows, candidates + 1, rank]
    scores = mx.addmm(base[:, None], previous, heads.markov_w2.rows(candidates).astype(mx.float32).swapaxes(1, 2))
    # There is no softmax here, because the host reads only seven of these nearly 2,000 rows.
    return candidates, scores - scores.max(-1, keepdims=True), previous
