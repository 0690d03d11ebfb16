"""Notices reasoning that goes round in circles."""

from collections import Counter, deque

_PHRASE, _EARLIER_USES = 8, 3
_WINDOW, _STALE_SHARE = 128, 0.9


class LoopGuard:
    """A loop is a long stretch made almost wholly of phrases already used three times.

    Counting phrases, not periods, also catches a sampled loop that varies a little each time round.
    """

    def __init__(self) -> None:
        self._phrase: deque[int] = deque(maxlen=_PHRASE)
        self._uses: Counter[int] = Counter()
        self._stale: deque[bool] = deque(maxlen=_WINDOW)

    def loops_with(self, token: int) -> bool:
        self._phrase.append(token)
        phrase = hash(tuple(self._phrase))
        self._stale.append(self._uses[phrase] >= _EARLIER_USES)
        self._uses[phrase] += 1
        return sum(self._stale) >= _STALE_SHARE * _WINDOW
