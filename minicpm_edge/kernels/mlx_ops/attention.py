"""Attention over the cache, cut into the shapes that Metal's fused kernels take. docs/metal.md has the rules."""

from collections.abc import Sequence
from itertools import pairwise

import mlx.core as mx

from minicpm_edge.kernels.interface import Segment

# Metal's vector kernel takes up to this many rows, with any number of keys.
VECTOR_ROWS = 4
# Its split kernel takes up to this many rows, if there are this many keys and no array mask.
SPLIT_ROWS, SPLIT_KEYS = 8, 128
# A call with more rows is not parallel over the keys. From this many keys on, two calls of the split kernel cost less
# than one such call, but three cost more.
LONG_CONTEXT = 2048


def attend(queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | str | None) -> mx.array:
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=queries.shape[-1] ** -0.5, mask=mask)


def split_rows(array: mx.array, cuts: list[int]) -> list[mx.array]:
    return list(mx.split(array, cuts, axis=2)) if cuts else [array]


def join_rows(pieces: list[mx.array]) -> mx.array:
    return mx.concatenate(pieces, axis=2) if len(pieces) > 1 else pieces[0]


def piece_rows(rows: int, keys: int) -> int:
    """The most rows that one call should have."""
    if rows <= SPLIT_ROWS:
        return rows if keys >= SPLIT_KEYS else VECTOR_ROWS
    return SPLIT_ROWS if rows <= 2 * SPLIT_ROWS and keys >= LONG_CONTEXT else rows


def attend_to_all(queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    rows = queries.shape[2]
    size = piece_rows(rows, keys.shape[2])
    return join_rows([attend(piece, keys, values, None) for piece in split_rows(queries, [*range(size, rows, size)])])


class CausalAttention:
    """One segment's rows attend to the cache, and to the rows before them."""

    def __init__(self, segment: Segment) -> None:
        self._cache, rows = segment.cache, segment.rows
        size = piece_rows(rows, segment.start + rows)
        self._cuts = list(range(size, rows, size))
        self._pieces = [
            (segment.start + end, "causal" if end - first > 1 else None)
            for first, end in pairwise([0, *self._cuts, rows])
        ]

    def attend(self, layer: int, queries: mx.array) -> mx.array:
        # This runs for each request in each layer, and nearly always for one piece.
        if not self._cuts:
            end, mask = self._pieces[0]
            return attend(queries, *self._cache.read(layer, 0, end), mask)
        pieces = zip(split_rows(queries, self._cuts), self._pieces, strict=True)
        return join_rows([attend(piece, *self._cache.read(layer, 0, end), mask) for piece, (end, mask) in pieces])


def positions_of(segments: Sequence[Segment]) -> mx.array:
    """The offsets for RoPE: the first position if there is only one segment, and otherwise a position for each row."""
    if len(segments) == 1:
        return mx.array(segments[0].start)
    return mx.array([segment.start + row for segment in segments for row in range(segment.rows)])
