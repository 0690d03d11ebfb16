"""Checked files as lazy arrays, in the precision that they will run in."""

from typing import Any, cast

import mlx.core as mx

from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.models.matrix import Matrix


class Weights:
    """Nothing is read until a model's parts are evaluated. Drop this first, so that sources are freed as they go."""

    def __init__(
        self, stored: Checkpoint[Any], *, as_float32: bool = False, dtype: mx.Dtype | None = None, bits: int = 16
    ) -> None:
        """`bits` packs what is stored dense, `as_float32` unpacks to float32, and `dtype` is that of activations."""
        self._packing, self._expand, self._bits = stored.packing, as_float32, bits
        self._arrays: dict[str, mx.array] = {}
        for shard in stored.shards:
            self._arrays |= cast(dict[str, mx.array], mx.load(str(shard), format="safetensors"))
        # One stray float32 tensor would promote everything after it, so all take the first matrix's type.
        first = next(iter(stored.shapes)).removesuffix(".weight")
        self.dtype = mx.float32 if as_float32 else dtype or self._stored(first).dtype

    def _stored(self, module: str) -> Matrix:
        if module not in self._packing:
            return Matrix(self._arrays[f"{module}.weight"])
        weight, scales, biases = (self._arrays[f"{module}.{part}"] for part in ("weight", "scales", "biases"))
        return Matrix(weight, scales, biases, *self._packing[module])

    def matrix(self, module: str) -> Matrix:
        matrix = self._stored(module)
        if self._bits < 16 and matrix.scales is None:
            matrix = matrix.packed(self._bits)
        matrix = matrix.astype(self.dtype)
        return Matrix(matrix.dense()) if self._expand else matrix

    def array(self, name: str) -> mx.array:
        return self._arrays[name].astype(self.dtype)
