"""A copy as a path in the draft's tree: it confirms the guesses that it shares, and goes on where they end."""

import numpy as np

from minicpm_edge.decoding.planning.calibration import column
from minicpm_edge.decoding.planning.guesses import Guesses

_AGREES, _AGREEING, _DOUBT, _DIFFERS, _DIFFERING, _BEYOND = (
    column("tree", name)
    for name in (
        "copy_agrees",
        "copy_odds_if_agreeing",
        "copy_strength_if_against",
        "is_copy_against_draft",
        "copy_odds_if_against_draft",
        "copy_odds_beyond_draft",
    )
)


def graft(tree: Guesses, copy: Guesses, log_odds: np.ndarray) -> Guesses:
    """`log_odds` are those of each of the copy's tokens by itself."""
    tokens, parents = list(tree.tokens), list(tree.parents)
    evidence = np.concatenate([tree.evidence, np.zeros((len(copy.tokens), tree.evidence.shape[1]))])
    children, parent, shared = tree.children(), -1, 0
    for token, odds in zip(copy.tokens, log_odds.tolist(), strict=True):
        others = [guess for guess in children.get(parent, ()) if tokens[guess] != token]
        evidence[others, _DOUBT] = np.logaddexp(0, odds)
        same = next((guess for guess in children.get(parent, ()) if tokens[guess] == token), None)
        if same is None:
            evidence[len(tokens), [_DIFFERS, _DIFFERING] if others else [_BEYOND]] = [1, odds] if others else [odds]
            break
        evidence[same, [_AGREES, _AGREEING]] = 1, odds
        parent, shared = same, shared + 1
    if rest := copy.tokens[shared:]:
        first = len(tokens)
        evidence[first + 1 : first + len(rest), _BEYOND] = log_odds[shared + 1 :]
        parents += [parent, *range(first, first + len(rest) - 1)]
        tokens += rest
    return Guesses("tree", tokens, parents, evidence[: len(tokens)])
