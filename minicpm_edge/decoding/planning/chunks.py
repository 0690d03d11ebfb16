"""How many rows of each prompt ride in a pass, by what such rows have been costing."""

from collections.abc import Sequence
from typing import NamedTuple

# With nobody writing, this is about the longest that a newcomer or a cancel waits.
_ALONE_SECONDS = 0.8
# Beside writers, a prompt may add this many plain steps to a round, times the readers for each writer.
_STEPS_BESIDE = 2.0
_FIRST_ROWS = 128
# Whole tiles suit the kernels. Beside writers, a chunk leaves room in its last tile for their guesses.
_TILE, _WRITERS_ROOM = 32, 8
# The oldest reader gets this many in any case, so that short prompts cannot starve a long one.
_OWED_ROWS = 8
# A row costs about twice as much after this much context.
_DOUBLING = 4096
# Without fused attention it doubles far sooner, so the estimate must follow the last chunk closely.
_FOLLOWING, _WORST_NEWS = 0.9, 1.6


class Reader(NamedTuple):
    unread: int
    length: int


class Chunker:
    def __init__(self, steady: bool) -> None:
        """Steady chunks ignore timings, so that 16-bit rounding repeats from run to run."""
        self.steady = steady
        self.row_seconds: float | None = None  # with no context

    def share(self, readers: Sequence[Reader], writers: int, step_seconds: float | None, most: int) -> list[int]:
        """`readers` come oldest first. Those nearest their end are served first, and end a pass that they fill."""
        budget = min(most, self._budget(readers, writers, step_seconds))
        sizes = [0] * len(readers)
        for index in sorted(range(len(readers)), key=lambda index: readers[index].unread):
            if readers[index].unread > budget and any(sizes):
                # A first token is due, and should not wait for a large chunk of someone else's prompt.
                sizes[index] = min(budget, _TILE)
                break
            sizes[index] = min(readers[index].unread, budget)
            budget -= sizes[index]
        sizes[0] = max(sizes[0], min(readers[0].unread, _OWED_ROWS))
        return sizes

    def _budget(self, readers: Sequence[Reader], writers: int, step_seconds: float | None) -> int:
        if self.steady:
            return readers[0].unread
        if self.row_seconds is None:
            return _FIRST_ROWS
        seconds = _ALONE_SECONDS
        if writers:
            seconds = min(seconds, _STEPS_BESIDE * (step_seconds or 0) * max(1, len(readers) / writers))
        nearest = min(readers)
        rows = int(seconds / (self.row_seconds * (1 + nearest.length / _DOUBLING)))
        room = _WRITERS_ROOM if writers else 0
        return max(1, (rows + room) // _TILE) * _TILE - room

    def observe(self, chunks: Sequence[tuple[int, int]], seconds: float, other_seconds: float) -> None:
        """A pass read these (rows, length after them), beside work that takes `other_seconds` by itself."""
        if sum(rows for rows, _ in chunks) < _TILE - _WRITERS_ROOM:
            return  # Its time is the pass's own, and says little about a row's.
        work = sum(rows * (1 + (length - rows / 2) / _DOUBLING) for rows, length in chunks)
        found = max(seconds - other_seconds, seconds / 4) / work
        # The first run of a shape also compiles its kernels, so there is a limit to bad news.
        last = self.row_seconds or found
        self.row_seconds = last + _FOLLOWING * (min(found, _WORST_NEWS * last) - last)
