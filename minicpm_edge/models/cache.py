"""The KV cache. It grows in steps, and is written in place."""

from collections.abc import Iterable, Sequence

import mlx.core as mx
import numpy as np

from minicpm_edge.kernels.interface import cache_row_bytes
from minicpm_edge.models.config import StackConfig

STEP = 256
# A long cache is copied in this many parts, with a wait between them, so that it is never in memory twice.
_PARTS, _LONG = 3, 8 * STEP


def capacity_for(rows: int) -> int:
    """Rounds up to a step. Steps grow with the length, so that the total time spent copying stays linear in it."""
    step = max(STEP, 1 << max(rows.bit_length() - 5, 0))
    return -(-rows // step) * step


def token_bytes(configs: Iterable[StackConfig], value_bytes: int) -> int:
    """What one token takes in the caches of these models."""
    return sum(
        2 * c.num_hidden_layers * c.num_key_value_heads * cache_row_bytes(c.head_dim, value_bytes) for c in configs
    )


class KVCache:
    """Each layer has one buffer for keys, and one for values.

    The cache does not know its length. Each write says where it goes, so rewinding just means writing further back.
    Keep no reference to a buffer or to a view of one, or the next write will copy all of it.
    """

    def __init__(self, config: StackConfig, dtype: mx.Dtype, capacity: int = 0) -> None:
        self._config, self._dtype = config, dtype
        self.token_bytes = token_bytes([config], dtype.size)
        self.capacity = capacity
        self.buffers = [self.blank(capacity) for _ in range(2 * config.num_hidden_layers)]  # keys, values, keys...

    def blank(self, rows: int) -> mx.array:
        width = cache_row_bytes(self._config.head_dim, self._dtype.size) // self._dtype.size
        return mx.zeros((1, self._config.num_key_value_heads, rows, width), self._dtype)

    @property
    def nbytes(self) -> int:
        return self.capacity * self.token_bytes

    def write(self, layer: int, start: int, keys: mx.array, values: mx.array) -> None:
        end = start + keys.shape[2]
        self.buffers[2 * layer][:, :, start:end] = keys
        self.buffers[2 * layer + 1][:, :, start:end] = values

    def read(self, layer: int, start: int, end: int) -> tuple[mx.array, mx.array]:
        return self.buffers[2 * layer][:, :, start:end], self.buffers[2 * layer + 1][:, :, start:end]

    def export(self, start: int, end: int) -> np.ndarray:
        """[buffers, heads, rows, bytes]: as bytes, since NumPy has no bfloat16."""
        return np.array(mx.concatenate([buffer[:, :, start:end] for buffer in self.buffers]).view(mx.uint8))

    def write_exported(self, start: int, exported: np.ndarray) -> None:
        stacked = mx.array(np.ascontiguousarray(exported)).view(self._dtype)
        for buffer, rows in zip(self.buffers, mx.split(stacked, len(self.buffers)), strict=True):
            buffer[:, :, start : start + stacked.shape[2]] = rows


def refill(caches: Sequence[KVCache], sources: Sequence[KVCache], kept: int, rows: int) -> None:
    """Gives each cache new buffers with capacity for `rows`, and copies its source's first `kept` rows into them."""
    capacity, copied = capacity_for(rows), list[mx.array]()
    part = -(-sum(len(cache.buffers) for cache in caches) // _PARTS)
    for cache, source in zip(caches, sources, strict=True):
        length = min(kept, source.capacity)
        for index in range(len(cache.buffers)):
            if kept > _LONG and len(copied) == part:
                mx.eval(copied)
                mx.clear_cache()
                copied = []
            copied.append(mx.concatenate([source.buffers[index][:, :, :length], cache.blank(capacity - length)], 2))
            cache.buffers[index] = copied[-1]
        cache.capacity = capacity
