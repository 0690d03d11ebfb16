"""Limits the lengths at which one client may reuse a prefix that another has cached.

Reuse is visible, in `cached_tokens` and in the time to the first token. If it went token by token, a client could find
another's text by guessing one token at a time.
"""

from bisect import bisect_right
from collections.abc import Sequence, Set
from typing import NamedTuple

from minicpm_edge.prefixes import common_prefix

_STEP_TOKENS = 256
# A shorter message is easy to guess, and cheap to read again.
_SHORTEST_MESSAGE = 32


class PrefixSteps(NamedTuple):
    length: int  # of the prompt
    # For each message: where it ends, and where the template's opening of the next reply ends.
    ends: list[tuple[int, int]]

    @classmethod
    def of(cls, prompt: list[int], end_ids: Set[int], openings: Sequence[list[int]], goes_on: bool) -> "PrefixSteps":
        """If the conversation `goes_on` from a reply, its short messages are reused too, so that an agent's cache still
        works.
        """
        ends, longest = [(0, 0)], max(map(len, openings), default=0)
        for end in (at for at, token in enumerate(prompt, start=1) if token in end_ids):
            if goes_on or end - ends[-1][0] >= _SHORTEST_MESSAGE:
                following = prompt[end : end + longest]
                ends.append((end, end + max((common_prefix(own, following) for own in openings), default=0)))
        return cls(len(prompt), ends)

    def round_down(self, shared: int, is_all_of_it: bool = False) -> int:
        """The length that may be reused.

        A prompt that continues a whole earlier request and its reply has nothing left to guess.
        """
        if is_all_of_it and shared != self.length:
            return shared
        end, opened = self.ends[bisect_right(self.ends, (shared, self.length)) - 1]
        return max(min(shared, opened), shared - (shared - end) % _STEP_TOKENS)
