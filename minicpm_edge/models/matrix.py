"""A weight matrix, dense or packed."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import mlx.core as mx


class Matrix(NamedTuple):
    """A tuple, so that it can be an argument of a compiled function."""

    weight: mx.array  # [outputs, inputs], with the inputs packed into words when there are scales
    scales: mx.array | None = None
    biases: mx.array | None = None
    group_size: int = 0
    bits: int = 16

    def __call__(self, x: mx.array) -> mx.array:
        if self.scales is None:
            return x @ self.weight.T
        return mx.quantized_matmul(x, self.weight, self.scales, self.biases, group_size=self.group_size, bits=self.bits)

    @property
    def arrays(self) -> list[mx.array]:
        return arrays_in(self)

    @property
    def dtype(self) -> mx.Dtype:
        return (self.weight if self.scales is None else self.scales).dtype

    def with_arrays(self, arrays: Sequence[mx.array]) -> "Matrix":
        if self.scales is None:
            return Matrix(arrays[0])
        return self._replace(weight=arrays[0], scales=arrays[1], biases=arrays[2])

    def dense(self) -> mx.array:
        if self.scales is None:
            return self.weight
        return mx.dequantize(self.weight, self.scales, self.biases, group_size=self.group_size, bits=self.bits)

    def rows(self, ids: mx.array) -> mx.array:
        """The dense rows with these ids: an embedding."""
        return self.with_arrays([array[ids] for array in self.arrays]).dense()

    def astype(self, dtype: mx.Dtype) -> "Matrix":
        return self.with_arrays([a if a.dtype == mx.uint32 else a.astype(dtype) for a in self.arrays])

    def packed(self, bits: int) -> "Matrix":
        """This matrix quantized, or as it is where no group size divides its width."""
        weight = self.dense()
        for group_size in (64, 32):
            if weight.shape[-1] % group_size == 0:
                words, scales, biases = mx.quantize(weight, group_size=group_size, bits=bits)
                return Matrix(words, scales, biases, group_size, bits)
        return self


class Tensors(Protocol):
    """Where a model gets its weights, by their names in the checkpoint."""

    def matrix(self, module: str) -> Matrix: ...

    def array(self, name: str) -> mx.array: ...


def fuse(matrices: Sequence[Matrix]) -> tuple[Matrix, ...]:
    """Stack matrices that read one input. Neighbours packed in different ways stay apart."""
    runs = [list(run) for _, run in groupby(matrices, key=lambda matrix: (matrix.bits, matrix.group_size))]
    return tuple(
        run[0].with_arrays([mx.concatenate(list(parts)) for parts in zip(*(m.arrays for m in run), strict=True)])
        for run in runs
    )


def arrays_in(nest: object) -> list[mx.array]:
    if isinstance(nest, list | tuple):
        return [array for item in nest for array in arrays_in(item)]
    return [nest] if isinstance(nest, mx.array) else []


def project(fused: tuple[Matrix, ...], x: mx.array) -> mx.array:
    return fused[0](x) if len(fused) == 1 else mx.concatenate([matrix(x) for matrix in fused], axis=-1)
