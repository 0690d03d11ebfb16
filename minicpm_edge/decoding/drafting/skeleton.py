"""Guesses under a grammar: the text that it forces, joined by the spaces and marks that the model has been using."""

from minicpm_edge.decoding.drafting.copies import MAX_COPY, CopyIndex
from minicpm_edge.decoding.planning.calibration import blank_evidence, column
from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses, chain_parents
from minicpm_edge.decoding.sampling.guide import GrammarState

_FORCED, _HABIT, _RECENT = (column("copy", name) for name in ("is_forced", "is_usual_layout", "is_recent_layout"))
_FOLLOWERS_TRIED, _RECENT_TRIED = 4, 48


def _layout(index: CopyIndex, state: GrammarState) -> tuple[int, int] | None:
    """The space or mark that is likeliest to come next, and the feature that says why."""
    for tokens, feature in (
        (index.followers(state.token, _FOLLOWERS_TRIED), _HABIT),
        (index.latest(_RECENT_TRIED), _RECENT),
    ):
        for token in tokens:
            if state.is_layout(token) and state.allows(token):
                return token, feature
    return None


def within_grammar(copy: Guesses, state: GrammarState, index: CopyIndex) -> Guesses:
    """One chain of forced text, as much of the copy as the grammar allows, and the layout between them."""
    tokens, evidence = list[int](), blank_evidence("copy", MAX_COPY)
    copied, after_forced = list(copy.tokens), False
    for at, row in enumerate(evidence):
        forced = state.forced
        layout = _layout(index, state) if not forced and state.expects_layout(after_forced) else None
        if forced:
            token, row[_FORCED] = forced[0], 1
        elif layout and (copied[at : at + 1] == [layout[0]] or not (copied[at:] and state.after(copied[at]))):
            token, row[layout[1]] = layout[0], 1
        elif copied[at:]:
            token, row[:] = copied[at], copy.evidence[at]
        else:
            break
        if not (following := state.after(token)):
            break
        tokens.append(token)
        state, after_forced, copied = following, bool(forced), copied if copied[at : at + 1] == [token] else []
    return Guesses("copy", tokens, chain_parents(len(tokens)), evidence[: len(tokens)]) if tokens else NOTHING
