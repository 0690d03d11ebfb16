"""Learns which whitespace and punctuation the model writes where a grammar leaves it the choice."""

import math
from dataclasses import dataclass, field

from minicpm_edge.decoding.drafting.prompt_lookup import PromptLookup
from minicpm_edge.decoding.sampling.guide import GrammarState

_MAX_SITUATIONS = 512
# How much of the old counts remains after each use. Between values they fade fast, because a new indent is likely to
# stay. Inside a value they fade slowly, because one stray comma says little.
_KEPT_BETWEEN_VALUES, _KEPT_IN_A_VALUE, _KEPT_OF_THE_SCORE = 0.4, 0.8, 0.95
_FORGOTTEN = 0.05
_RECENT_TRIED, _RECENT_ODDS = 48, 1.5


@dataclass
class _Usual:
    uses: dict[int, float] = field(default_factory=dict)
    token: int | None = None  # the token with the most uses
    right: float = 0.0
    wrong: float = 0.0


class WhitespacePredictor:
    def __init__(self) -> None:
        self._usual: dict[int, _Usual] = {}  # by situation, the least recent first

    def note(self, state: GrammarState, token: int) -> None:
        usual = self._usual[state.situation] = self._usual.pop(state.situation, _Usual())
        if len(self._usual) > _MAX_SITUATIONS:
            del self._usual[next(iter(self._usual))]
        right = token == usual.token or (usual.token is None and state.is_layout(token))
        usual.right = _KEPT_OF_THE_SCORE * usual.right + (1 if right else 0)
        usual.wrong = _KEPT_OF_THE_SCORE * usual.wrong + (0 if right else 1)
        if state.is_layout(token):
            kept = _KEPT_BETWEEN_VALUES if state.after_layout else _KEPT_IN_A_VALUE
            usual.uses = {used: kept * uses for used, uses in usual.uses.items() if uses > _FORGOTTEN}
            usual.uses[token] = usual.uses.get(token, 0) + 1
            usual.token = max(usual.uses, key=usual.uses.__getitem__)

    def predict(self, state: GrammarState, lookup: PromptLookup) -> list[tuple[float, int]]:
        """Up to one pair of log odds and token.

        It is the usual token in this situation or, in a new situation, the most recent one that the grammar allows.
        """
        if usual := self._usual.get(state.situation):
            odds = math.log((usual.right + 0.3) / (usual.wrong + 0.3))
            return [(odds, usual.token)] if usual.token is not None and state.after(usual.token) else []
        if state.after_layout and not state.in_free_text:
            for token in lookup.latest(_RECENT_TRIED):
                if state.is_layout(token) and state.allows(token) and state.after(token):
                    return [(_RECENT_ODDS, token)]
        return []
