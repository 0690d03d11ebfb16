"""One draft pass, read once: every path through a few hundred candidates a row."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from minicpm_edge.decoding.continuation import Continuation
from minicpm_edge.decoding.drafting.tree import Lattice
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.models.draft import Draft


def group_maxima(scores: mx.array, groups: int) -> mx.array:
    """[rows, groups] ids of high scores, with no sort. Common tokens have neighbouring ids, so groups stride."""
    rows, vocab_size = scores.shape
    groups = min(groups, vocab_size)
    if vocab_size % groups:
        scores = mx.pad(scores, [(0, 0), (0, -vocab_size % groups)], constant_values=-mx.inf)
    return mx.argmax(scores.reshape(rows, -1, groups), axis=1) * groups + mx.array(np.arange(groups, dtype=np.uint32))


class Lattices:
    """Those of several requests, on their way from the device."""

    def __init__(self, arrays: list[mx.array], block_size: int) -> None:
        self._arrays, self._size = arrays, block_size
        mx.async_eval(arrays)

    def wait(self) -> None:
        mx.eval(self._arrays)

    def read(self, index: int) -> Lattice:
        return Lattice(*(np.asarray(array)[index * self._size : (index + 1) * self._size] for array in self._arrays))

    def best_chain(self, anchor: int, count: int) -> mx.array:
        """[1 + count]: of a lone request, the anchor and the best token after each, found on the device."""
        candidates, scores, _ = self._arrays
        width = candidates.shape[1]
        # For each candidate, the place of its best successor among all the rows' candidates.
        following = (mx.argmax(scores[:, :width], axis=-1) + mx.arange(0, candidates.size, width)[:, None]).flatten()
        shifted, places = following[width:], [following[:1]]
        for _ in range(count - 1):
            places.append(shifted[places[-1]])
        return mx.concatenate([mx.array([anchor], mx.uint32), candidates.flatten()[mx.concatenate(places)]])


def _noise(continuation: Continuation, shape: tuple[int, int], sharpness: float) -> mx.array:
    sampler = continuation.sampler
    if sampler.settings.greedy:
        return mx.zeros(shape)
    # Weaker noise ranks the tokens as sharper logits would.
    scale: float = sampler.settings.temperature / sharpness
    return sampler.noise.rows(continuation.context.length + 1, shape[0]) * scale


def start_lattices(draft: Draft, hidden: mx.array, continuations: Sequence[Continuation], tuning: Tuning) -> Lattices:
    """`hidden` is the draft's output for these requests."""
    size = draft.config.block_size
    logits = (draft.rough_head or draft.lm_head)(hidden)
    noise = None
    if not all(continuation.sampler.settings.greedy for continuation in continuations):
        noise = mx.concatenate([_noise(c, (size, logits.shape[1]), tuning.sharpness) for c in continuations])
    candidates = group_maxima(logits if noise is None else logits + noise, tuning.candidates)
    if draft.rough_head:
        base = (draft.lm_head.rows(candidates) @ hidden[:, :, None])[:, :, 0].astype(mx.float32)
    else:
        base = mx.take_along_axis(logits, candidates, axis=1).astype(mx.float32)
    if noise is not None:
        base = base + mx.take_along_axis(noise, candidates, axis=1)
    before = []
    for index, continuation in enumerate(continuations):
        anchors = mx.array(np.full((1, candidates.shape[1]), continuation.anchor, np.uint32))
        before += [anchors, candidates[index * size : (index + 1) * size - 1]]
    previous = draft.markov_w1.rows(mx.concatenate(before)).astype(mx.float32)
    previous = mx.pad(previous, [(0, 0), (0, 1), (0, 0)])  # [rows, candidates + 1, rank]
    scores = mx.addmm(base[:, None], previous, draft.markov_w2.rows(candidates).astype(mx.float32).swapaxes(1, 2))
    # No softmax: a tree reads about ten of these rows, and there are nearly 2,000.
    return Lattices([candidates, scores - scores.max(-1, keepdims=True), draft.confidence(hidden, previous)], size)
