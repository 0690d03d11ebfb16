"""Chunked prefill: decides how many rows of each prompt join a pass, from what such rows have recently cost."""

from collections.abc import Sequence
from typing import NamedTuple

# How long a chunk takes when no request is decoding. A new request, or a cancel, waits up to this long.
_ALONE_SECONDS = 0.8
# Beside decoding requests, a chunk may take this many plain steps. It may take more if prompts outnumber replies.
_STEPS_BESIDE = 2.0
_FIRST_ROWS = 128
# The kernels are fastest on whole tiles of rows. A chunk leaves part of its last tile to the requests that decode.
_TILE, _DECODE_ROWS = 32, 8
# The oldest prompt always gets this many rows, so that short prompts cannot starve a long one.
_OWED_ROWS = 8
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


class Chunker:
    def __init__(self, deterministic: bool = False) -> None:
        """A `deterministic` chunker ignores timings, so that 16-bit rounding repeats from run to run."""
        self._deterministic = deterministic
        self.row_seconds: float | None = None  # the cost of one row, with no context

    def share(self, prompts: Sequence[Prefilling], decoding: int, step_seconds: float | None) -> list[int]:
        """The size of each prompt's chunk.

        `prompts` come oldest first, but those nearest their end are served first.
        """
        budget = min(self._budget(prompts, decoding, step_seconds), *(prompt.largest_chunk for prompt in prompts))
        sizes = [0] * len(prompts)
        for index in sorted(range(len(prompts)), key=lambda index: prompts[index].left):
            if prompts[index].left > budget and any(sizes):
                # Another prompt ends in this pass. Its first token should not wait for a large chunk of this one.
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
        reserved = _DECODE_ROWS if decoding else 0
        return max(1, (rows + reserved) // _TILE) * _TILE - reserved

    def observe(self, chunks: Sequence[Chunk], seconds: float, other_seconds: float) -> None:
        """A pass read these chunks in `seconds`, beside decoding that would take `other_seconds` by itself."""
        if sum(rows for rows, _ in chunks) < _TILE - _DECODE_ROWS:
            return  # So few rows take the time of any pass, which says little about the cost of a row.
        work = sum(rows * (1 + (start + rows / 2) / _DOUBLING) for rows, start in chunks)
        found = max(seconds - other_seconds, seconds / 4) / work
        # The first run of a shape also compiles its kernels, so one slow pass raises the estimate only so far.
        last = self.row_seconds or found
        self.row_seconds = last + _FOLLOWING * (min(found, _WORST_NEWS * last) - last)
