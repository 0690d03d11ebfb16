"""Which tokens may come next: under a grammar, and while a cut token is being healed."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from minicpm_edge.errors import InputError


class Spellings(Protocol):
    size: int
    end_ids: frozenset[int]

    @property
    def tokens(self) -> list[bytes]: ...

    @property
    def layout(self) -> np.ndarray: ...

    def starting_with(self, start: bytes) -> list[int]: ...

    def starts_of(self, data: bytes) -> list[int]: ...


def _has(bits: np.ndarray, token: int) -> bool:
    return bool(bits.item(token // 8) >> token % 8 & 1)


class _Cursor:
    """One matcher serves every path, by rolling back and going forward. A copy would cost its whole history."""

    def __init__(self, matcher: Any, spellings: Spellings) -> None:
        self.matcher, self.end_ids, self.layout = matcher, spellings.end_ids, spellings.layout
        self.path: list[GrammarState] = []  # the states that it has passed, by depth

    def move_to(self, state: "GrammarState") -> Any:
        ahead = []
        while state.parent and self.path[state.depth - 1 : state.depth] != [state]:
            ahead.append(state)
            state = state.parent
        if len(self.path) > state.depth:
            self.matcher.rollback(len(self.path) - state.depth)
            del self.path[state.depth :]
        for state in reversed(ahead):
            self.matcher.consume_token(state.token)
            self.path.append(state)
        return self.matcher


class GrammarState:
    """The grammar after some path of tokens. What it works out is kept, for the proposal and the masks to share."""

    def __init__(self, cursor: _Cursor, parent: "GrammarState | None" = None, token: int = 0) -> None:
        self._cursor, self.parent, self.token = cursor, parent, token
        self.depth: int = parent.depth + 1 if parent else 0
        self._next: dict[int, GrammarState | None] = {}
        self._mask: np.ndarray | None = None
        self._forced: list[int] | None = None
        self._situation: int | None = None

    @property
    def forced(self) -> list[int]:
        """The tokens that the grammar leaves no choice about."""
        if self._forced is None:
            forced = self._cursor.move_to(self).compute_ff_tokens()
            self._forced = [token for token in forced if token not in self._cursor.end_ids]
        return self._forced

    def after(self, token: int) -> "GrammarState | None":
        """None for a token that cannot come next, or that ends the turn."""
        if token not in self._next:
            state = GrammarState(self._cursor, self, token)
            if self._forced:
                # In forced text the matcher accepts any spelling, and the mask only one.
                fits, state._forced = token == self._forced[0], self._forced[1:] or None
            elif token in self._cursor.end_ids:
                fits = False
            else:
                fits = (
                    self.allows(token)
                    if self._mask is not None
                    else self._cursor.move_to(self).validate_tokens([token])
                )
            self._next[token] = state if fits else None
        return self._next[token]

    @property
    def mask(self) -> np.ndarray:
        """A bit for each token, low bit first."""
        if self._mask is None:
            self._mask = np.frombuffer(self._cursor.move_to(self).compute_bitmask(), np.uint8)
        return self._mask

    def allows(self, token: int) -> bool:
        return _has(self.mask, token)

    def is_layout(self, token: int) -> bool:
        """Whether it is only spaces and marks."""
        return _has(self._cursor.layout, token)

    @property
    def after_layout(self) -> bool:
        return self.depth > 0 and self.is_layout(self.token)

    @property
    def in_free_text(self) -> bool:
        """As inside a string, where most of the vocabulary is allowed."""
        return int(np.count_nonzero(self.mask)) > len(self.mask) / 2

    @property
    def situation(self) -> int:
        """The same for all places that allow the same layout, such as those after a comma or inside a last string."""
        if self._situation is None:
            layout = self._cursor.layout
            self._situation = hash(((self.mask[: len(layout)] & layout).tobytes(), self.after_layout))
        return self._situation

    def commit(self, token: int) -> "GrammarState":
        """The state after a token that is committed. This one is never asked again, and lets go of what it knows."""
        following = self._next.get(token) or GrammarState(self._cursor, self, token)
        self._next, self._mask = {}, None
        return following


class Guide:
    def __init__(self, spellings: Spellings, matcher: Any, to_spell: list[int]) -> None:
        """The reply must first spell the text of the tokens `to_spell`, with these or with longer ones."""
        self._spellings = spellings
        self._matcher = matcher
        self.state = GrammarState(_Cursor(matcher, spellings)) if matcher else None
        self._usual, self._unspelled = to_spell, b"".join(spellings.tokens[token] for token in to_spell)

    @property
    def healing(self) -> bool:
        return bool(self._unspelled)

    def check(self, tokens: Sequence[int]) -> None:
        """Raises if the grammar cannot vouch for these tokens, which the target has chosen."""
        if not self.state:
            return
        for state, token in zip(self._states(tokens[:-1]), tokens, strict=True):
            # A matcher that has failed allows only the end of the turn, which would pass for a clean stop.
            if not (state and state.allows(token)) or self._matcher.is_error():
                cause = " ".join(self._matcher.get_error().split())[:200] or "no token fits"
                raise InputError(f"Its grammar could not be followed ({cause}). Simplify the schema or grammar.")

    def follow(self, token: int) -> None:
        if self._unspelled:
            self._unspelled = self._unspelled[len(self._spellings.tokens[token]) :]
            self._usual = self._usual[1:] if self._usual[:1] == [token] else []
        if self.state:
            self.state = self.state.commit(token)

    def masks(self, drafted: Sequence[int]) -> np.ndarray | None:
        """[1 + drafted, bytes]. The rows after a forbidden token are never reached, so any mask will do for them."""
        if self._unspelled:
            return self._healing_mask()[None]
        if not self.state:
            return None
        return np.stack([(state or self.state).mask for state in self._states(drafted)])

    def _states(self, tokens: Sequence[int]) -> list[GrammarState | None]:
        return list(accumulate(tokens, lambda state, token: state and state.after(token), initial=self.state))

    def _healing_mask(self) -> np.ndarray:
        spellings, allowed = self._spellings, np.zeros(-(-self._spellings.size // 32) * 32, bool)
        allowed[spellings.starting_with(self._unspelled)] = True
        # Left to choose among all the shorter tokens, a model takes a common one and spells the rest badly.
        allowed[self._usual[:1] if self._usual and not self.state else spellings.starts_of(self._unspelled)] = True
        mask = np.packbits(allowed, bitorder="little")
        return mask & self.state.mask[: len(mask)] if self.state else mask
