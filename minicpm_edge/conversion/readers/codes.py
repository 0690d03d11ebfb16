"""Another format's quantization codes as a matrix of MLX's, which computes scale * code + bias."""

import mlx.core as mx
import numpy as np

from minicpm_edge.kernels.matrix import Matrix


def matrix_of(codes: np.ndarray, scales: np.ndarray, biases: np.ndarray, bits: int, dtype: mx.Dtype) -> Matrix:
    """Codes are [outputs, inputs], and the others [outputs, groups]. MLX packs neighbours, low bits first."""
    codes = codes.astype(np.uint8, order="C")
    if bits == 4:
        packed = codes[:, 0::2] | codes[:, 1::2] << 4
    elif bits == 8:
        packed = codes
    else:
        spread = np.unpackbits(codes[:, :, None], axis=-1, count=bits, bitorder="little")
        packed = np.packbits(spread.reshape(len(codes), -1), axis=-1, bitorder="little")
    floats = (mx.array(np.ascontiguousarray(part, np.float32)).astype(dtype) for part in (scales, biases))
    return Matrix(
        mx.array(np.ascontiguousarray(packed).view("<u4")),
        next(floats),
        next(floats),
        codes.shape[1] // scales.shape[1],
        bits,
    )
