"""Guesses under a grammar: the text that it forces, joined by the spaces and marks that the model has been using."""

from collections.abc import Iterator

import numpy as np

from minicpm_edge.decoding.continuation import Continuation
from minicpm_edge.decoding.drafting.copies import MAX_COPY, CopyIndex
from minicpm_edge.decoding.drafting.habits import LayoutHabits
from minicpm_edge.decoding.planning.calibration import chance, evidence_of
from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses, chain_parents
from minicpm_edge.decoding.sampling.guide import GrammarState

_RECENT_TRIED = 48
# Past these log odds no habit is looked up, since that needs a mask.
_SURE_COPY = 2.0
_FORCED, _RECENT = evidence_of("copy", is_forced=1), evidence_of("copy", is_recent_layout=1)


def _layout(state: GrammarState, habits: LayoutHabits, index: CopyIndex) -> Iterator[tuple[int, np.ndarray]]:
    if usual := habits.guess(state):
        yield usual[0], evidence_of("copy", is_usual_layout=1, layout_odds=usual[1])
    elif state.after_layout and not habits.knows(state) and not state.in_free_text:
        for token in index.latest(_RECENT_TRIED):
            if state.is_layout(token) and state.allows(token):
                yield token, _RECENT
                return


def skeleton(continuation: Continuation, least_survival: float) -> Guesses:
    """One chain. Each token is forced, or else the likelier of the usual layout and the copy."""
    state, index = continuation.sampler.grammar_state, continuation.copies
    assert state and index
    # A value is often lifted from the prompt, so its first token is match enough.
    copy = index.guess(any_match=not state.after_layout)
    log_odds = continuation.outlook.copy_calibration.log_odds
    tokens, evidence, survival = list[int](), list[np.ndarray](), 1.0
    while state and len(tokens) < MAX_COPY and survival > least_survival:
        if state.forced:
            token, row = state.forced[0], _FORCED
        else:
            offers = []
            if copy.tokens[: len(tokens)] == tokens and len(copy.tokens) > len(tokens):
                offers.append((copy.tokens[len(tokens)], copy.evidence[len(tokens)]))
            if not (offers and log_odds(offers[0][1]) > _SURE_COPY and state.after(offers[0][0])):
                offers += _layout(state, continuation.habits, index)
            allowed = [(float(log_odds(row)), token, row) for token, row in offers if state.after(token)]
            if not allowed:
                break
            odds, token, row = max(allowed, key=lambda offer: offer[0])
            survival *= chance(odds)
        tokens.append(token)
        evidence.append(row)
        state = state.after(token)
    return Guesses("copy", tokens, chain_parents(len(tokens)), np.array(evidence)) if tokens else NOTHING
