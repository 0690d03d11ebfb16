"""Chunked prefill: decides how many rows of each prompt join a pass, from what such rows have recently cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# With no request decoding, a chunk takes at most this many seconds, and this many plain steps. A new request, or a
# cancel, waits up to that long.
_ALONE_SECONDS, _ALONE_STEPS = 0.8, 32
# Beside decoding requests, chunks get this much time for each second of decoding, and more if prompts outnumber them.
_SHARE_BESIDE = 1.0
_FIRST_ROWS = 128
# The kernels are fastest on whole tiles of rows.
_TILE = 32
# The oldest prompt always gets this part of the rows, so that short prompts cannot starve a long one.
_OWED = 1 / 8
# A row costs about twice as much after this much context.
_DOUBLING = 4096
# Without fused attention the cost doubles far sooner, so the estimate must follow the last chunk closely.
_FOLLOWING, _WORST_NEWS = 0.9, 1.6


class Prefilling(NamedTuple):
    """A sequence that is still reading its prompt."""

    left: int
    length: int  # of its context
    largest_chunk: int  # that the kernels take at this length


class Chunk(NamedTuple):
    rows: int
    start: int


class Decoding(NamedTuple):
    """The sequences that decode in a pass."""

    sequences: int = 0
    rows: int = 0
    steps: float = 1  # what a pass of only their rows would cost, in plain steps
    step_seconds: float | None = None  # of a plain step, if the planner has timed one


class Chunker:
    def __init__(self, deterministic: bool = False) -> None:
        """A `deterministic` chunker ignores timings, so that 16-bit rounding repeats from run to run."""
        self._deterministic = deterministic
        self.row_seconds: float | None = None  # the cost of one row, with no context
        # This stands in for a plain step, which the planner times only in `auto` rounds that have no chunk.
        self._quickest_step = math.inf

    def share(self, prompts: Sequence[Prefilling], decoding: Decoding) -> list[int]:
        """The size of each prompt's chunk.

        `prompts` come oldest first, but those nearest their end are served first.
        """
        left = budget = min(self._budget(prompts, decoding), *(prompt.largest_chunk for prompt in prompts))
        sizes = [0] * len(prompts)
        for index in sorted(range(len(prompts)), key=lambda index: prompts[index].left):
            if prompts[index].left > left and any(sizes):
                break  # Another prompt ends in this pass. Its first token should not wait for a chunk of this one.
            sizes[index] = min(prompts[index].left, left)
            left -= sizes[index]
        sizes[0] = max(sizes[0], min(prompts[0].left, math.ceil(sum(sizes) * _OWED), budget))
        return sizes

    def _budget(self, prompts: Sequence[Prefilling], decoding: Decoding) -> int:
        if self._deterministic:
            return prompts[0].left
        if self.row_seconds is None:
            return _TILE if decoding.sequences else _FIRST_ROWS
        nearest, step = min(prompts), decoding.step_seconds or self._quickest_step
        seconds = min(_ALONE_SECONDS, _ALONE_STEPS * step)
        if decoding.sequences:
            share = _SHARE_BESIDE * max(1, len(prompts) / decoding.sequences)
            seconds = min(seconds, share * decoding.steps * step) if step < math.inf else 0
        rows = round(seconds / (self.row_seconds * (1 + nearest.length / _DOUBLING)))
        if rows >= _TILE:
            return rows - (rows + decoding.rows) % _TILE
        # Less than a tile is wasteful, unless it keeps others decoding. A prompt's last rows delay them only once.
        return _TILE if nearest.left <= _TILE or not decoding.sequences else max(1, rows)

    def observe(self, chunks: Sequence[Chunk], decoding: Decoding, seconds: float) -> None:
        """A pass read these chunks, if any, and took `seconds`."""
        if decoding.sequences:
            self._quickest_step = min(self._quickest_step, seconds / decoding.steps)
        if sum(rows for rows, _ in chunks) < _TILE // 2:
            return  # So few rows take the time of any pass, which says little about the cost of a row.
        other_seconds = decoding.steps * (decoding.step_seconds or 0)
        work = sum(rows * (1 + (start + rows / 2) / _DOUBLING) for rows, start in chunks)
        found = max(seconds - other_seconds, seconds / 4) / work
        # The first run of a shape also compiles its kernels, so one slow pass raises the estimate only so far.
        last = self.row_seconds or found
        self.row_seconds = last + _FOLLOWING * (min(found, _WORST_NEWS * last) - last)
