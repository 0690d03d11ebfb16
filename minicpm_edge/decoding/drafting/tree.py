"""The likeliest paths through a draft's lattice, grown best first on the host."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from minicpm_edge.decoding.planning.calibration import blank_evidence, column
from minicpm_edge.decoding.planning.guesses import MAX_TREE, Guesses
from minicpm_edge.decoding.sampling.guide import GrammarState

_MAX_LOGIT = 8.0
# No plan takes a guess less likely than this, so the tree is not grown that far.
_LEAST_REACH = 0.01
# The search for a token that a grammar allows gives up after this many that it forbids.
_MAX_FORBIDDEN = 6
_FORCED = column("tree", "is_forced")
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
    rank: int  # among its siblings; -1 for one that a grammar forces
    token: int
    depth: int
    column: int | None  # in the lattice, which may lack a forced token
    state: GrammarState | None
    log_odds: float = 0.0
    confidence: float = 0.0


def _children(lattice: Lattice, node: _Candidate, index: int, most: int) -> list[_Candidate]:
    depth, state, reach = node.depth + 1, node.state, -node.minus_reach
    if state and state.forced:
        token = state.forced[0]
        columns = np.flatnonzero(lattice.candidates[depth : depth + 1] == token).tolist()
        return [_Candidate(-reach, index, -1, token, depth, next(iter(columns), None), state.after(token))]
    if depth >= len(lattice.base):
        return []
    scores, confidence = lattice.base[depth], 0.0
    if node.column is not None:
        scores = scores + lattice.markov[depth, node.column]
        confidence = _bounded(float(lattice.confidence[depth, node.column]))
    best = int(scores.argmax())
    weights = np.exp(scores - scores[best])
    total, children = float(weights.sum()), list[_Candidate]()
    for _ in range(most + _MAX_FORBIDDEN):
        weight, token = float(weights[best]), int(lattice.candidates[depth, best])
        share = min(weight / max(total, 1e-6), 1.0)
        odds = _bounded(math.log((share + 1e-9) / (1 - share + 1e-6)))
        own = reach / (1 + math.exp(-odds))
        if len(children) == most or (children and own < _LEAST_REACH):
            break
        following = state and state.after(token)
        if following or not state:
            children.append(_Candidate(-own, index, len(children), token, depth, best, following, odds, confidence))
        else:
            total -= weight
        weights[best] = 0
        best = int(weights.argmax())
    return children


def grow_tree(lattice: Lattice, branches: int, state: GrammarState | None = None) -> Guesses:
    """Under a grammar, only through the tokens that it allows."""
    taken: list[_Candidate] = []
    with np.errstate(all="ignore"):
        frontier = _children(lattice, _Candidate(-1.0, -1, 0, 0, -1, 0, state), -1, branches)
        while frontier and len(taken) < MAX_TREE:
            taken.append(node := heapq.heappop(frontier))
            if len(taken) < MAX_TREE and (-node.minus_reach > _LEAST_REACH or branches == 1):
                for child in _children(lattice, node, len(taken) - 1, branches):
                    heapq.heappush(frontier, child)
    evidence = blank_evidence("tree", len(taken))
    for row, node in zip(evidence, taken, strict=True):
        kind, confidence = (_ALTERNATIVE, _CONFIDENCE_IF_ALTERNATIVE) if node.rank else (_BEST, _CONFIDENCE_IF_BEST)
        row[_FORCED if node.rank < 0 else kind], row[_ODDS], row[confidence] = 1, node.log_odds, node.confidence
    return Guesses("tree", [node.token for node in taken], [node.parent for node in taken], evidence)


def head_confidence(tree: Guesses, guess: int) -> float | None:
    """What the confidence head itself said of a guess. It rates only the best token after each parent."""
    row = tree.evidence[guess]
    return 1 / (1 + math.exp(-row[_CONFIDENCE_IF_BEST])) if row[_BEST] else None
