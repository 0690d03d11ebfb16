"""Chunked prefill: how many rows of each prompt ride in a pass, by what such rows have been costing."""

from collections.abc import Sequence
from typing import NamedTuple

# With nobody decoding, this is about the longest that a newcomer or a cancel waits.
_ALONE_SECONDS = 0.8
# A prompt may add this many plain steps to a round of decoding, and more where prompts outnumber replies.
_STEPS_BESIDE = 2.0
_FIRST_ROWS = 128
# Whole tiles suit the kernels. A chunk leaves room in its last tile for the rows of those that decode.
_TILE, _DECODE_ROOM = 32, 8
# The oldest prompt gets this many in any case, so that short prompts cannot starve a long one.
_OWED_ROWS = 8
# A row costs about twice as much after this much context.
_DOUBLING = 4096
# Without fused attention it doubles far sooner, so the estimate must follow the last chunk closely.
_FOLLOWING, _WORST_NEWS = 0.9, 1.6


class Prefilling(NamedTuple):
    """A sequence that is still reading its prompt."""

    left: int
    length: int  # of its context
    largest_chunk: int  # that the kernels take at this length


class Chunk(NamedTuple):
    rows: int
    start: int


class Chunker:
    def __init__(self, deterministic: bool = False) -> None:
        """A `deterministic` chunker ignores timings, so that 16-bit rounding repeats from run to run."""
        self._deterministic = deterministic
        self.row_seconds: float | None = None  # with no context

    def share(self, prompts: Sequence[Prefilling], decoding: int, step_seconds: float | None) -> list[int]:
        """`prompts` come oldest first. Those nearest their end are served first, and end a pass that they fill."""
        budget = min(self._budget(prompts, decoding, step_seconds), *(prompt.largest_chunk for prompt in prompts))
        sizes = [0] * len(prompts)
        for index in sorted(range(len(prompts)), key=lambda index: prompts[index].left):
            if prompts[index].left > budget and any(sizes):
                # A first token is due, and should not wait for a large chunk of someone else's prompt.
                sizes[index] = min(budget, _TILE)
                break
            sizes[index] = min(prompts[index].left, budget)
            budget -= sizes[index]
        sizes[0] = max(sizes[0], min(prompts[0].left, _OWED_ROWS))
        return sizes

    def _budget(self, prompts: Sequence[Prefilling], decoding: int, step_seconds: float | None) -> int:
        if self._deterministic:
            return prompts[0].left
        if self.row_seconds is None:
            return _FIRST_ROWS
        seconds = _ALONE_SECONDS
        if decoding:
            seconds = min(seconds, _STEPS_BESIDE * (step_seconds or 0) * max(1, len(prompts) / decoding))
        nearest = min(prompts)
        rows = int(seconds / (self.row_seconds * (1 + nearest.length / _DOUBLING)))
        room = _DECODE_ROOM if decoding else 0
        return max(1, (rows + room) // _TILE) * _TILE - room

    def observe(self, chunks: Sequence[Chunk], seconds: float, other_seconds: float) -> None:
        """A pass read these chunks in `seconds`, beside decoding that would take `other_seconds` by itself."""
        if sum(rows for rows, _ in chunks) < _TILE - _DECODE_ROOM:
            return  # Its time is the pass's own, and says little about a row's.
        work = sum(rows * (1 + (start + rows / 2) / _DOUBLING) for rows, start in chunks)
        found = max(seconds - other_seconds, seconds / 4) / work
        # The first run of a shape also compiles its kernels, so there is a limit to bad news.
        last = self.row_seconds or found
        self.row_seconds = last + _FOLLOWING * (min(found, _WORST_NEWS * last) - last)
