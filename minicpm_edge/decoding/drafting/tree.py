"""The likeliest paths through a draft's lattice, grown best first on the host."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from minicpm_edge.decoding.planning.calibration import blank_evidence, column
from minicpm_edge.decoding.planning.guesses import MAX_TREE, Guesses

_MAX_LOGIT = 8.0
# No plan takes a guess less likely than this, so the tree is not grown that far.
_LEAST_REACH = 0.01
_BEST, _ALTERNATIVE, _ODDS, _CONFIDENCE_IF_BEST, _CONFIDENCE_IF_ALTERNATIVE = (
    column("tree", name)
    for name in ("is_best", "is_alternative", "log_odds", "confidence_if_best", "confidence_if_alternative")
)


class Lattice(NamedTuple):
    candidates: np.ndarray  # [block, n] token ids
    base: np.ndarray  # [block, n] logits, with the sampling noise
    markov: np.ndarray  # [block, n before, n] what each token of the row before adds
    confidence: np.ndarray  # [block, n before] logits


def _bounded(logit: float) -> float:
    # A damaged draft gives NaN, which must not reach what the scheduler has learned.
    return -_MAX_LOGIT if math.isnan(logit) else max(-_MAX_LOGIT, min(_MAX_LOGIT, logit))


class _Candidate(NamedTuple):
    """They sort likeliest first."""

    minus_reach: float
    parent: int
    rank: int
    depth: int
    column: int
    log_odds: float
    confidence: float


def _children(lattice: Lattice, parent: int, depth: int, before: int, reach: float, most: int) -> list[_Candidate]:
    scores = lattice.base[depth] + lattice.markov[depth, before]
    best = int(scores.argmax())
    weights = np.exp(scores - scores[best])
    total, confidence = float(weights.sum()), _bounded(float(lattice.confidence[depth, before]))
    children: list[_Candidate] = []
    while True:
        share = float(weights[best]) / total
        odds = _bounded(math.log((share + 1e-9) / (1 - share + 1e-6)))
        own = reach / (1 + math.exp(-odds))
        if children and own < _LEAST_REACH:
            return children
        children.append(_Candidate(-own, parent, len(children), depth, best, odds, confidence))
        if len(children) == most:
            return children
        weights[best] = 0
        best = int(weights.argmax())


def grow_tree(lattice: Lattice, branches: int) -> Guesses:
    taken: list[_Candidate] = []
    with np.errstate(all="ignore"):
        frontier = _children(lattice, -1, 0, 0, 1.0, branches)
        while frontier and len(taken) < MAX_TREE:
            taken.append(node := heapq.heappop(frontier))
            reach = -node.minus_reach
            if node.depth + 1 < len(lattice.base) and len(taken) < MAX_TREE and (reach > _LEAST_REACH or branches == 1):
                for child in _children(lattice, len(taken) - 1, node.depth + 1, node.column, reach, branches):
                    heapq.heappush(frontier, child)
    evidence = blank_evidence("tree", len(taken))
    for row, node in zip(evidence, taken, strict=True):
        kind, confidence = (_ALTERNATIVE, _CONFIDENCE_IF_ALTERNATIVE) if node.rank else (_BEST, _CONFIDENCE_IF_BEST)
        row[kind], row[_ODDS], row[confidence] = 1, node.log_odds, node.confidence
    tokens = [int(lattice.candidates[node.depth, node.column]) for node in taken]
    return Guesses("tree", tokens, [node.parent for node in taken], evidence)


def head_confidence(tree: Guesses, guess: int) -> float | None:
    """What the confidence head itself said of a guess. It rates only the best token after each parent."""
    row = tree.evidence[guess]
    return 1 / (1 + math.exp(-row[_CONFIDENCE_IF_BEST])) if row[_BEST] else None
