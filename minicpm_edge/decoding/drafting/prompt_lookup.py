"""Prompt lookup: propose what followed the last time that the newest tokens appeared."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence

from minicpm_edge.decoding.proposal import MAX_PROPOSAL, NOTHING, Proposal

_LONGEST_MATCH = 64
# The numbers of last tokens to search for. A long key finds the best of many similar places, and a short one finds any.
_KEY_LENGTHS, _SHORT_KEYS = (8, 3), (2, 1)
# When the text departs from a match of at least 6 tokens, as at an edit, it often returns to it. We look up to 12
# tokens further on in the source, for the next 12 tokens of the text.
_WORTH_REJOINING, _NEAR, _PATIENCE = 6, 12, 12
_RECENT_TOKENS = 16384
_BETWEEN = chr(sys.maxunicode)


def _confidence(matched: int, rejoins: bool) -> float:
    """The longer the match, the likelier it is to continue."""
    return (2.9 if rejoins else 1.4) + 1.3 * math.log(min(matched, _LONGEST_MATCH) / 8)


def _as_string(tokens: Iterable[int]) -> str:
    """One character for each token, so that Python's string search can serve as the index."""
    return "".join(map(chr, tokens))


class RecentReplies:
    """The tokens of recent replies, to search too. An agent often repeats itself from one request to the next."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, tokens: Sequence[int]) -> None:
        self.text = (self.text + _as_string(tokens) + _BETWEEN)[-_RECENT_TOKENS:]


class PromptLookup:
    def __init__(self, tokens: Iterable[int], recent: RecentReplies | None = None) -> None:
        self._text = (recent.text if recent else "") + _as_string(tokens)
        # For the last long match: where it ended in its source, and where it ended in the reply.
        self._followed: tuple[int, int] | None = None

    def extend(self, new: Iterable[int]) -> None:
        self._text += _as_string(new)

    def latest(self, count: int) -> Iterator[int]:
        return map(ord, self._text[: -count - 1 : -1].partition(_BETWEEN)[0])

    def _matched(self, source: int) -> int:
        text, matched = self._text, 0
        while matched < min(source, _LONGEST_MATCH) and text[source - 1 - matched] == text[-1 - matched]:
            matched += 1
        return matched

    def _rejoined(self) -> int | None:
        """The place in the last long match's source from which the text continues, if it does."""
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

    def propose(self, any_match: bool = False) -> Proposal:
        text, lengths = self._text, _KEY_LENGTHS + _SHORT_KEYS if any_match else _KEY_LENGTHS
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
        # If the match runs up to the end of the text, the text is periodic, so the proposal repeats the period.
        ahead = (text[source : source + MAX_PROPOSAL] * MAX_PROPOSAL)[:MAX_PROPOSAL].partition(_BETWEEN)[0]
        confidences = [_confidence(matched + index, rejoins) for index in range(len(ahead))]
        return Proposal("lookup", list(map(ord, ahead)), confidences) if ahead else NOTHING
