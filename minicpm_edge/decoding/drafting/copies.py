"""Guesses from text that is already there: what followed the last time that these tokens appeared."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from minicpm_edge.decoding.planning.calibration import blank_evidence, column
from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses, chain_parents

MAX_COPY = 31
_LONGEST_MATCH = 64
# The long key finds the right place among many that end alike; the short one finds any.
_KEY_LENGTHS, _SHORT_KEYS = (8, 3), (2, 1)
# After an edit to a copied run of at least this length, the copy is looked for this near, and for this long.
_WORTH_REJOINING, _NEAR, _PATIENCE = 6, 12, 12
_RECENT_TOKENS = 16384
_BETWEEN = chr(sys.maxunicode)
_CONSTANT, _LOG_RUN, _REJOINS = (column("copy", name) for name in ("constant", "log_run", "rejoins_after_edit"))


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each token, so that the string search of the standard library is the index."""
    return "".join(map(chr, tokens))


class RecentReplies:
    """An agent repeats itself from one request to the next."""

    def __init__(self) -> None:
        self.spelled = ""

    def add(self, tokens: Sequence[int]) -> None:
        self.spelled = (self.spelled + _spelled(tokens) + _BETWEEN)[-_RECENT_TOKENS:]


class CopyIndex:
    def __init__(self, tokens: Iterable[int], recent: RecentReplies | None = None) -> None:
        self._text = (recent.spelled if recent else "") + _spelled(tokens)
        self._followed: tuple[int, int] | None = None  # the last long match: where its source ended, and where it did

    def extend(self, new: Iterable[int]) -> None:
        self._text += _spelled(new)

    def shorten(self, count: int) -> None:
        self._text, self._followed = self._text[: len(self._text) - count], None

    def latest(self, count: int) -> Iterator[int]:
        return map(ord, self._text[: -count - 1 : -1].partition(_BETWEEN)[0])

    def _matched(self, source: int) -> int:
        text, matched = self._text, 0
        while matched < min(source, _LONGEST_MATCH) and text[source - 1 - matched] == text[-1 - matched]:
            matched += 1
        return matched

    def _rejoined(self) -> int | None:
        """Where the text picks up the source that it was following, or has just left."""
        if not self._followed:
            return None
        text, (source, here) = self._text, self._followed
        while here < len(text) and text[source] == text[here]:
            source, here = source + 1, here + 1
        self._followed = source, here
        if here == len(text):
            return source
        for length in (3, 2, 1) if len(text) - here <= _PATIENCE else ():
            found = text.find(text[-length:], source, min(source + _NEAR + length, len(text) - 1))
            if found >= 0 and length <= len(text) - here:
                return found + length
        return None

    def guess(self, any_match: bool = False) -> Guesses:
        text, lengths = self._text, _KEY_LENGTHS + _SHORT_KEYS * any_match
        places = (found + n for n in lengths if (found := text.rfind(text[-n:], 0, len(text) - 1)) >= 0)
        source, rejoined = next(places, None), self._rejoined()
        if rejoined and (source is None or self._matched(source) < max(self._matched(rejoined) + 1, _WORTH_REJOINING)):
            source = rejoined
        if source is None:
            return NOTHING
        matched = self._matched(source)
        rejoins = source == rejoined and self._followed is not None and self._followed[1] < len(text)
        if matched >= _WORTH_REJOINING:
            self._followed = source, len(text)
        # A copy that reaches the present goes round again, as the text that it predicts would.
        ahead = (text[source : source + MAX_COPY] * MAX_COPY)[:MAX_COPY].partition(_BETWEEN)[0]
        evidence = blank_evidence("copy", len(ahead))
        evidence[:, _CONSTANT], evidence[:, _REJOINS] = 1, rejoins
        evidence[:, _LOG_RUN] = np.log(np.minimum(matched + np.arange(len(ahead)), _LONGEST_MATCH) / 8)
        return Guesses("copy", list(map(ord, ahead)), chain_parents(len(ahead)), evidence) if ahead else NOTHING
