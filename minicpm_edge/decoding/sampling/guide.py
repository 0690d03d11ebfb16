"""Which tokens may come next: under a grammar, and during token healing.

Healing takes back a prefix's last tokens, which may be a word cut short, and lets the model choose them again.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from minicpm_edge.errors import InputError


class TokenBytes(Protocol):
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
    """One matcher serves every path, by rolling back and then advancing.

    Copying it would cost as much as its whole history.
    """

    def __init__(self, matcher: Any, vocabulary: TokenBytes) -> None:
        self.matcher, self.end_ids, self.layout = matcher, vocabulary.end_ids, vocabulary.layout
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
    """The state of the grammar after some tokens.

    It caches what it computes, because both proposing and masking need that.
    """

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
                # In forced text the matcher accepts any tokenization, but the mask allows only one.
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
        """Whether the token is only whitespace and punctuation."""
        return _has(self._cursor.layout, token)

    @property
    def after_layout(self) -> bool:
        return self.depth > 0 and self.is_layout(self.token)

    @property
    def in_free_text(self) -> bool:
        """Whether most of the vocabulary is allowed, as it is inside a string."""
        return int(np.count_nonzero(self.mask)) > len(self.mask) / 2

    @property
    def situation(self) -> int:
        """A hash that is equal for all states that allow the same whitespace and punctuation, such as those after a
        comma.
        """
        if self._situation is None:
            layout = self._cursor.layout
            self._situation = hash(((self.mask[: len(layout)] & layout).tobytes(), self.after_layout))
        return self._situation

    def commit(self, token: int) -> "GrammarState":
        """The state after a committed token. This state is never used again, so it drops what it has cached."""
        following = self._next.get(token) or GrammarState(self._cursor, self, token)
        self._next, self._mask = {}, None
        return following


class Guide:
    def __init__(self, vocabulary: TokenBytes, matcher: Any, to_heal: list[int]) -> None:
        """The reply must start with the text of the tokens `to_heal`, written with those tokens or with longer ones."""
        self._vocabulary = vocabulary
        self._matcher = matcher
        self.state = GrammarState(_Cursor(matcher, vocabulary)) if matcher else None
        self._usual, self._unhealed = to_heal, b"".join(vocabulary.tokens[token] for token in to_heal)

    @property
    def healing(self) -> bool:
        return bool(self._unhealed)

    def check(self, tokens: Sequence[int]) -> None:
        """Raises unless the grammar allows these tokens, which the target has chosen."""
        if not self.state:
            return
        for state, token in zip(self._states(tokens[:-1]), tokens, strict=True):
            # A matcher that has failed allows only the end of the turn, which would look like a normal stop.
            if not (state and state.allows(token)) or self._matcher.is_error():
                cause = " ".join(self._matcher.get_error().split())[:200] or "no token fits"
                raise InputError(f"Its grammar could not be followed ({cause}). Simplify the schema or grammar.")

    def follow(self, token: int) -> None:
        if self._unhealed:
            self._unhealed = self._unhealed[len(self._vocabulary.tokens[token]) :]
            self._usual = self._usual[1:] if self._usual[:1] == [token] else []
        if self.state:
            self.state = self.state.commit(token)

    def masks(self, drafted: Sequence[int]) -> np.ndarray | None:
        """[1 + drafted, bytes]. The rows after a forbidden token are never reached, so any mask will do for them."""
        if self._unhealed:
            return self._healing_mask()[None]
        if not self.state:
            return None
        return np.stack([(state or self.state).mask for state in self._states(drafted)])

    def _states(self, tokens: Sequence[int]) -> list[GrammarState | None]:
        return list(accumulate(tokens, lambda state, token: state and state.after(token), initial=self.state))

    def _healing_mask(self) -> np.ndarray:
        vocabulary, allowed = self._vocabulary, np.zeros(-(-self._vocabulary.size // 32) * 32, bool)
        allowed[vocabulary.starting_with(self._unhealed)] = True
        # If all shorter tokens were allowed, the model would take a common one, and then tokenize the rest unnaturally.
        allowed[self._usual[:1] if self._usual and not self.state else vocabulary.starts_of(self._unhealed)] = True
        mask = np.packbits(allowed, bitorder="little")
        return mask & self.state.mask[: len(mask)] if self.state else mask
