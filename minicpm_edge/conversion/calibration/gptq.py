"""GPTQ (Frantar et al., 2022) in its LDL form (Chee et al., 2023), into MLX's affine format."""

from itertools import product

import mlx.core as mx
import numpy as np

from minicpm_edge.checkpoint.inspection import Packing
from minicpm_edge.conversion.readers.codes import matrix_of
from minicpm_edge.kernels.matrix import Matrix

# How much may be cut from each end of a group's range, in steps of the whole range's grid.
_CLIPS = (0, 0.375, 0.75, 1.35)


def _codes(weights: np.ndarray, scales: np.ndarray, biases: np.ndarray, bits: int) -> np.ndarray:
    return np.asarray(np.rint((weights - biases) / scales).clip(0, 2**bits - 1))


def _best_grid(group: np.ndarray, energy: np.ndarray, bits: int, dtype: mx.Dtype) -> np.ndarray:
    """From [inputs, outputs], each output's scale and bias, as they will be stored: [2, outputs]."""
    low, steps = group.min(axis=0), 2**bits - 1
    step = (group.max(axis=0) - low) / steps
    cuts = [(below, above) for below, above in product(_CLIPS, repeat=2) if below + above < steps / 2]
    exact = np.array([(step * (1 - (below + above) / steps), low + step * below) for below, above in cuts])
    grids = np.array(mx.array(exact).astype(dtype).astype(mx.float32))
    grids[:, 0][grids[:, 0] == 0] = 1  # A group of equal weights has no range, and is represented by its bias alone.
    errors = [energy @ (_codes(group, scale, bias, bits) * scale + bias - group) ** 2 for scale, bias in grids]
    return np.asarray(np.choose(np.argmin(errors, axis=0), grids))


class Gptq:
    """Rounds the matrices that read one input. Each column's error is made up for by the columns not yet rounded."""

    def __init__(self, hessian: np.ndarray, damping: float) -> None:
        """`hessian` is the inputs' X'X. Damping keeps a small sample's accidents from being fitted."""
        self._energy = hessian.diagonal() + (damping * hessian.diagonal().mean() or 1)
        # The strongest input comes last and is rounded first, while most columns can still compensate for it.
        self._order = np.argsort(self._energy, kind="stable")
        ordered = hessian[np.ix_(self._order, self._order)]
        np.fill_diagonal(ordered, self._energy[self._order])
        factor = np.linalg.cholesky(ordered)
        self._feedback = factor / factor.diagonal()

    def __call__(self, weight: np.ndarray, packing: Packing, dtype: mx.Dtype) -> Matrix:
        size, bits = packing
        columns = np.ascontiguousarray(weight.T)  # [inputs, outputs]
        # Every grid is chosen first, so that columns can be rounded in any order and stored in their own.
        groups = zip(columns.reshape(-1, size, len(weight)), self._energy.reshape(-1, size), strict=True)
        grids = np.array([_best_grid(group, energy, bits, dtype) for group, energy in groups])
        wanted, codes = columns[self._order], np.empty(columns.shape, np.uint8)
        errors = np.empty_like(wanted)
        for done, at in enumerate(reversed(range(len(columns))), start=1):
            column = self._order[at]
            scale, bias = grids[column // size]
            codes[column] = _codes(wanted[at], scale, bias, bits)
            errors[at] = columns[column] - (codes[column] * scale + bias)
            # Errors are propagated in blocks of 1, 2, 1, 4, 1, 2, 1, 8…, so that nearly all the arithmetic is in large
            # products.
            block = done & -done
            rounded, following = slice(at, at + block), slice(max(at - block, 0), at)
            wanted[following] += self._feedback[rounded, following].T @ errors[rounded]
        return matrix_of(codes.T, grids[:, 0].T, grids[:, 1].T, bits, dtype)
