"""A weight matrix, dense or packed."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx

GROUP_SIZES = (64, 32)


class Matrix(NamedTuple):
    """A tuple, so that it can be an argument of a compiled function."""

    weight: mx.array  # [outputs, inputs], with the inputs packed into words when there are scales
    scales: mx.array | None = None
    biases: mx.array | None = None
    group_size: int = 0
    bits: int = 16
    # A LoRA adapter's [rank, inputs] and [outputs, rank]. It stays separate, because merging it into weights of 16 bits
    # or fewer would round most of it away.
    lora: tuple[mx.array, mx.array] | None = None

    def __call__(self, x: mx.array) -> mx.array:
        if self.scales is None:
            y = x @ self.weight.T
        else:
            y = mx.quantized_matmul(
                x, self.weight, self.scales, self.biases, group_size=self.group_size, bits=self.bits
            )
        return mx.addmm(y, x @ self.lora[0].T, self.lora[1].T) if self.lora else y

    @property
    def arrays(self) -> list[mx.array]:
        """The weight, the scales and the biases, without the adapter."""
        return arrays_in(self[:3])

    @property
    def dtype(self) -> mx.Dtype:
        return (self.weight if self.scales is None else self.scales).dtype

    def with_arrays(self, arrays: Sequence[mx.array]) -> "Matrix":
        if self.scales is None:
            return Matrix(arrays[0])
        return self._replace(weight=arrays[0], scales=arrays[1], biases=arrays[2])

    def dense(self) -> mx.array:
        weight = self.weight
        if self.scales is not None:
            weight = mx.dequantize(weight, self.scales, self.biases, group_size=self.group_size, bits=self.bits)
        return weight + self.lora[1] @ self.lora[0] if self.lora else weight

    def rows(self, ids: mx.array) -> mx.array:
        """The dense rows with these ids: an embedding."""
        rows = self.with_arrays([array[ids] for array in self.arrays])
        return (rows._replace(lora=(self.lora[0], self.lora[1][ids])) if self.lora else rows).dense()

    def astype(self, dtype: mx.Dtype) -> "Matrix":
        return self.with_arrays([a if a.dtype == mx.uint32 else a.astype(dtype) for a in self.arrays])

    def packed(self, bits: int, group_sizes: Sequence[int] = GROUP_SIZES) -> "Matrix":
        """This matrix quantized, or as it is where no group size divides its width."""
        weight = self.dense()
        for group_size in group_sizes:
            if weight.shape[-1] % group_size == 0:
                words, scales, biases = mx.quantize(weight, group_size=group_size, bits=bits)
                return Matrix(words, scales, biases, group_size, bits)
        return self


def _fused_lora(matrices: Sequence[Matrix]) -> tuple[mx.array, mx.array] | None:
    """Stacks the adapters.

    Their second matrices go on a block diagonal, so that each still reaches only its own outputs.
    """
    downs, ups, row = [], [], 0
    outputs = sum(matrix.weight.shape[0] for matrix in matrices)
    for matrix in matrices:
        if matrix.lora:
            downs.append(matrix.lora[0])
            ups.append(mx.pad(matrix.lora[1], [(row, outputs - row - matrix.weight.shape[0]), (0, 0)]))
        row += matrix.weight.shape[0]
    return (mx.concatenate(downs), mx.concatenate(ups, axis=1)) if downs else None


def fuse(matrices: Sequence[Matrix]) -> tuple[Matrix, ...]:
    """Stacks matrices that read the same input. Neighbours that are packed in different ways stay separate."""
    runs = [list(run) for _, run in groupby(matrices, key=lambda matrix: (matrix.bits, matrix.group_size))]
    return tuple(
        run[0]
        .with_arrays([mx.concatenate(list(parts)) for parts in zip(*(m.arrays for m in run), strict=True)])
        ._replace(lora=_fused_lora(run))
        for run in runs
    )


def arrays_in(nest: object) -> list[mx.array]:
    if isinstance(nest, list | tuple):
        return [array for item in nest for array in arrays_in(item)]
    return [nest] if isinstance(nest, mx.array) else []


def project(fused: tuple[Matrix, ...], x: mx.array) -> mx.array:
    return fused[0](x) if len(fused) == 1 else mx.concatenate([matrix(x) for matrix in fused], axis=-1)
