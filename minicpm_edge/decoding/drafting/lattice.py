"""Drafts tokens faster: the Markov head scores only a few hundred candidates in each row, and the host picks a path."""

import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from minicpm_edge.decoding.proposal import CERTAIN, MAX_PROPOSAL, Proposal, bounded, sigmoid
from minicpm_edge.decoding.sampling.guide import GrammarState
from minicpm_edge.decoding.sequence import Sequence
from minicpm_edge.models.draft import Draft

CANDIDATES = 256
# The draft's distribution is flatter than the target's. Sharpening it by this factor makes their samples agree more
# often.
_SHARPNESS = 1.6
# The search for a candidate that the grammar allows gives up after this many forbidden ones.
_MAX_FORBIDDEN = 6
# The device is idle while the host picks the path, so the host stops once the path is this unlikely.
_LEAST_SURVIVAL = 0.03


class Lattices(NamedTuple):
    """The score of each candidate after each token that could come before it.

    Those `n before` tokens are the candidates of the previous row, and one more that stands for any other token, such
    as a forced one. The CPU kernels give only one: the best token of the previous row.
    """

    candidates: mx.array  # [sequences * block, n] token ids
    scores: mx.array  # [sequences * block, n before, n] logits up to 0, with the noise
    head: mx.array  # [sequences * block, n before] the confidence head's logits
    block_size: int


def _noise(sequence: Sequence, shape: tuple[int, int]) -> mx.array:
    sampler = sequence.sampler
    if sampler.settings.greedy:
        return mx.zeros(shape)
    scale: float = sampler.settings.temperature / _SHARPNESS
    return sampler.noise.rows(sequence.context.length + 1, shape[0]) * scale


def start_lattices(draft: Draft, hidden: mx.array, sequences: list[Sequence]) -> Lattices:
    """`hidden` is the draft's output for these sequences."""
    size, vocab_size = draft.config.block_size, draft.config.vocab_size
    noise = None
    if not all(sequence.sampler.settings.greedy for sequence in sequences):
        noise = mx.concatenate([_noise(sequence, (size, vocab_size)) for sequence in sequences])
    anchors, width = [sequence.anchor for sequence in sequences], min(CANDIDATES, vocab_size)
    candidates, scores, previous = draft.kernels.lattice(draft.heads, hidden, noise, anchors, width)
    lattices = Lattices(candidates, scores, draft.confidence(hidden, previous), size)
    mx.async_eval(lattices[:3])
    return lattices


def draft_confidence(odds: float, head: float) -> float:
    """Blends a token's log odds among the candidates, which include the noise, with the confidence head's logit."""
    return -0.4 + 0.7 * bounded(odds) + 0.25 * bounded(head)


def _best_allowed(candidates: np.ndarray, scores: np.ndarray, state: GrammarState | None) -> tuple[int, float] | None:
    """The column of the best candidate that may come next, and its log odds against the rest."""
    weights = np.exp(scores)
    for _ in range(1 + _MAX_FORBIDDEN):
        column = int(weights.argmax())
        own, weights[column] = weights.item(column), 0
        if not state or state.after(candidates.item(column)):
            return column, math.log((own + 1e-9) / (float(weights.sum()) + 1e-6))
    return None


def read_lattice(lattices: Lattices, index: int, state: GrammarState | None) -> Proposal:
    """Picks the best token of each row, given the one before it.

    Tokens that a grammar forces take the place of rows.
    """
    mx.eval(lattices[:3])
    rows = slice(index * lattices.block_size, (index + 1) * lattices.block_size)
    candidates, scores, head = (np.asarray(array)[rows] for array in lattices[:3])
    tokens, confidences, survival, column = list[int](), list[float](), 1.0, 0
    while len(tokens) < MAX_PROPOSAL and survival > _LEAST_SURVIVAL:
        row, before = len(tokens), min(column, scores.shape[1] - 1)
        if state and state.forced:
            token, confidence = state.forced[0], CERTAIN
            column = next(iter(np.flatnonzero(candidates[row : row + 1] == token).tolist()), -1)
        elif row < len(candidates) and (best := _best_allowed(candidates[row], scores[row, before], state)):
            column, odds = best
            token, confidence = candidates.item(row, column), draft_confidence(odds, head.item(row, before))
        else:
            break
        tokens.append(token)
        confidences.append(confidence)
        survival *= sigmoid(confidence)
        state = state and state.after(token)
    return Proposal("draft", tokens, confidences)
