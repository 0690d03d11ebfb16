"""The likeliest paths through a draft's lattice, grown best first on the host."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from minicpm_edge.decoding.planning.guesses import Guesses

MAX_GUESSES = 15
_MAX_LOGIT = 8.0


class Lattice(NamedTuple):
    candidates: np.ndarray  # [block, n] token ids
    base: np.ndarray  # [block, n] logits, with the sampling noise
    markov: np.ndarray  # [block, n before, n] what each token of the row before adds
    confidence: np.ndarray  # [block, n before] logits


def _bounded(logit: float) -> float:
    # A damaged draft gives NaN, which must not reach what the scheduler has learned.
    return -_MAX_LOGIT if math.isnan(logit) else max(-_MAX_LOGIT, min(_MAX_LOGIT, logit))


def grow_tree(lattice: Lattice, branches: int) -> Guesses:
    """A guess's evidence is (is best, is an alternative, its log odds, the confidence in each of those cases)."""
    tokens: list[int] = []
    parents: list[int] = []
    evidence: list[tuple[float, ...]] = []
    frontier: list[tuple[float, int, int, int, tuple[float, ...]]] = []

    def open_children(parent: int, depth: int, before: int, reach: float) -> None:
        scores = lattice.base[depth] + lattice.markov[depth, before]
        best = scores.argsort()[: -branches - 1 : -1]
        weights = np.exp(scores - scores[best[0]])
        confidence = _bounded(float(lattice.confidence[depth, before]))
        shares = (weights[best] / weights.sum()).tolist()
        for rank, (candidate, share) in enumerate(zip(best.tolist(), shares, strict=True)):
            odds = _bounded(math.log((share + 1e-9) / (1 - share + 1e-6)))
            features = (0, 1, odds, 0, confidence) if rank else (1, 0, odds, confidence, 0)
            heapq.heappush(frontier, (-reach / (1 + math.exp(-odds)), parent, depth, candidate, features))

    with np.errstate(all="ignore"):
        open_children(-1, 0, 0, 1.0)
        while frontier and len(tokens) < MAX_GUESSES:
            priority, parent, depth, candidate, features = heapq.heappop(frontier)
            tokens.append(int(lattice.candidates[depth, candidate]))
            parents.append(parent)
            evidence.append(features)
            if depth + 1 < len(lattice.base) and len(tokens) < MAX_GUESSES:
                open_children(len(tokens) - 1, depth + 1, candidate, -priority)
    return Guesses("tree", tokens, parents, np.array(evidence))


def head_confidence(tree: Guesses, guess: int) -> float | None:
    """What the confidence head itself said of a guess. It rates only the best token after each parent."""
    is_best, _, _, logit, _ = tree.evidence[guess]
    return 1 / (1 + math.exp(-logit)) if is_best else None
