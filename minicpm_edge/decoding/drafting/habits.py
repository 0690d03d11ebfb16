"""Which spaces and marks the model writes where a grammar leaves it the choice, learned from reply to reply."""

import math
from dataclasses import dataclass, field

from minicpm_edge.decoding.sampling.guide import GrammarState

_MAX_SITUATIONS = 512
# What is kept of a count at each use. An indent changes for good, but a stray mark inside a value changes nothing.
_KEPT_BETWEEN_VALUES, _KEPT_IN_A_VALUE, _KEPT_OF_THE_SCORE = 0.4, 0.8, 0.95
_FORGOTTEN = 0.05


@dataclass
class _Habit:
    uses: dict[int, float] = field(default_factory=dict)
    token: int | None = None  # the most used
    right: float = 0.0
    wrong: float = 0.0


class LayoutHabits:
    def __init__(self) -> None:
        self._habits: dict[int, _Habit] = {}  # by situation, the least recent first

    def note(self, state: GrammarState, token: int) -> None:
        habit = self._habits[state.situation] = self._habits.pop(state.situation, _Habit())
        if len(self._habits) > _MAX_SITUATIONS:
            del self._habits[next(iter(self._habits))]
        right = token == habit.token or (habit.token is None and state.is_layout(token))
        habit.right = _KEPT_OF_THE_SCORE * habit.right + right
        habit.wrong = _KEPT_OF_THE_SCORE * habit.wrong + (not right)
        if state.is_layout(token):
            kept = _KEPT_BETWEEN_VALUES if state.after_layout else _KEPT_IN_A_VALUE
            habit.uses = {used: kept * uses for used, uses in habit.uses.items() if uses > _FORGOTTEN}
            habit.uses[token] = habit.uses.get(token, 0) + 1
            habit.token = max(habit.uses, key=habit.uses.__getitem__)

    def knows(self, state: GrammarState) -> bool:
        return state.situation in self._habits

    def guess(self, state: GrammarState) -> tuple[int, float] | None:
        """The usual layout here, and the log odds with which it has come."""
        habit = self._habits.get(state.situation)
        if not habit or habit.token is None:
            return None
        return habit.token, math.log((habit.right + 0.3) / (habit.wrong + 0.3))
