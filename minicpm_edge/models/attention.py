"""Attention over the cache, kept to the shapes that Metal's fused kernels take."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

# An array mask stays in the vector kernel for this many rows, and is 3-4x slower beyond.
MASKED_ROWS = 4


def attend(queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | str | None) -> mx.array:
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=queries.shape[-1] ** -0.5, mask=mask)


def ancestry(parents: Sequence[int]) -> np.ndarray:
    """[rows, rows]: whether the second row is on the first one's path, itself included."""
    on_path = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents[1:], start=1):
        on_path[row] |= on_path[parent]
    return on_path


def is_chain(parents: Sequence[int]) -> bool:
    return all(parent == row - 1 for row, parent in enumerate(parents))


class ChainLayout:
    """Rows that follow one another from position `start`."""

    def __init__(self, start: int) -> None:
        self.positions = mx.array(start)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        return attend(queries, keys, values, "causal" if queries.shape[2] > 1 else None)


class TreeLayout:
    """Rows that each see the cache and their own ancestors. A parent comes before its children."""

    def __init__(self, start: int, parents: Sequence[int]) -> None:
        on_path = ancestry(parents)
        self.positions = mx.array((start - 1 + on_path.sum(axis=1)).astype(np.int32))
        self._cuts = list(range(MASKED_ROWS, len(parents), MASKED_ROWS))
        mask = mx.concatenate([mx.ones((len(parents), start), mx.bool_), mx.array(on_path)], axis=1)
        self._masks = mx.split(mask, self._cuts)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        pieces = zip(mx.split(queries, self._cuts, axis=2), self._masks, strict=True)
        return mx.concatenate([attend(piece, keys, values, mask) for piece, mask in pieces], axis=2)
