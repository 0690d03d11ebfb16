"""Which turns of a long chat go into the prompt."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from minicpm_edge.limits import MAX_CHARACTERS_PER_TOKEN
from minicpm_edge.text.messages import Message

# No template spends fewer tokens than this on a message.
LEAST_TOKENS = 2


def weight(message: Message) -> int:
    """In characters, for bounding the tokens without making them."""
    calls = len(repr(message["tool_calls"])) if "tool_calls" in message else 0
    text = len(message["content"]) + len(message.get("reasoning_content", ""))
    return text + calls + LEAST_TOKENS * MAX_CHARACTERS_PER_TOKEN


@dataclass
class Window:
    """A chat that first outgrows its context keeps as many recent turns as fit.

    Each later cut frees half the room, so that the prompt keeps its start, and its cache, for many turns.
    """

    left_out: int = 0
    messages: int = 0  # in the last prompt

    def fit(self, messages: list[Message], most: int, encode: Callable[[list[Message]], list[int]]) -> list[int] | None:
        """The prompt within `most` tokens; or else the last turn alone, or None if `encode` refuses even that."""
        if len(messages) < self.messages:
            self.left_out = 0
        self.messages = len(messages)
        if not self.left_out and 0 < len(whole := encode(messages)) <= most:
            return whole
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
        systems = [index for index, message in enumerate(messages) if message["role"] == "system"]

        @cache
        def prompt(turn: int) -> list[int]:
            kept = [messages[index] for index in systems if index < starts[turn]] + messages[starts[turn] :]
            return encode(kept if turn else messages)

        last = len(starts) - 1
        turn = min(self.left_out, last)
        if not turn or not 0 < len(prompt(turn)) <= most:
            goal = (most + len(prompt(last))) // 2 if self.left_out else most
            # Outwards from the last turn, so that no more is tokenized than a few times what fits.
            span = 1
            while span <= last - turn and 0 < len(prompt(last - span)) <= goal:
                span *= 2
            turns = range(max(turn, last - span + 1), last)
            turn = turns.start + bisect_left(turns, True, key=lambda turn: 0 < len(prompt(turn)) <= goal)
        self.left_out = turn = min(turn, last)
        return prompt(turn) or None
