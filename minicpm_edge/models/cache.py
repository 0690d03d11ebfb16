"""Keys and values, grown in steps and written in place."""

from collections.abc import Iterable

import mlx.core as mx

from minicpm_edge.models.config import StackConfig

STEP = 256


def capacity_for(rows: int) -> int:
    """Steps widen with the length, so that all the copying stays proportional to it."""
    step = max(STEP, 1 << max(rows.bit_length() - 5, 0))
    return -(-rows // step) * step


def token_bytes(configs: Iterable[StackConfig], value_bytes: int) -> int:
    """What one token takes in the caches of these models."""
    return sum(2 * c.num_hidden_layers * c.num_key_value_heads * c.head_dim for c in configs) * value_bytes


class KVCache:
    """One buffer a layer for keys, and one for values.

    It has no length of its own: writers say where, so rewinding is only writing further back.
    Hold no reference to a buffer or to a view of one, or the next write copies all of it.
    """

    def __init__(self, config: StackConfig, dtype: mx.Dtype) -> None:
        self._config, self._dtype = config, dtype
        self.capacity = 0
        self.keys = [self._blank(0) for _ in range(config.num_hidden_layers)]
        self.values = [self._blank(0) for _ in range(config.num_hidden_layers)]

    def _blank(self, rows: int) -> mx.array:
        return mx.zeros((1, self._config.num_key_value_heads, rows, self._config.head_dim), self._dtype)

    @property
    def nbytes(self) -> int:
        return self.capacity * token_bytes([self._config], self._dtype.size)

    def reserve(self, rows: int) -> None:
        if rows > self.capacity:
            self.fill_from(self, self.capacity, rows)

    def fill_from(self, source: "KVCache", kept: int, rows: int) -> None:
        """Take new buffers with room for `rows`, which begin with the source's first `kept`."""
        capacity = capacity_for(rows)
        for mine, theirs in ((self.keys, source.keys), (self.values, source.values)):
            for layer in range(len(mine)):
                mine[layer] = mx.concatenate([theirs[layer][:, :, :kept], self._blank(capacity - kept)], axis=2)
                if kept > 8 * STEP:
                    # One buffer at a time, or a long cache would be in memory twice.
                    mx.eval(mine[layer])
                    mx.clear_cache()
        self.capacity = capacity

    def write(self, layer: int, start: int, keys: mx.array, values: mx.array) -> None:
        end = start + keys.shape[2]
        self.keys[layer][:, :, start:end] = keys
        self.values[layer][:, :, start:end] = values

    def read(self, layer: int, start: int, end: int) -> tuple[mx.array, mx.array]:
        return self.keys[layer][:, :, start:end], self.values[layer][:, :, start:end]
