"""For a prompt's many rows, whether packed weights are quicker to use as they are or to unpack first."""

from collections.abc import Callable
from time import perf_counter

import mlx.core as mx

from minicpm_edge.kernels.matrix import Matrix

# Below this, unpacking a matrix costs more than any product with it.
_FEWEST_ROWS = 128
_TRIALS, _MOST_SECONDS = 3, 0.05
# Unpacking takes memory, so it must clearly win.
_MARGIN = 0.9


def _seconds(product: Callable[[], mx.array]) -> float:
    began = perf_counter()
    mx.eval(product())
    return perf_counter() - began


class WideProducts:
    """Which way is faster depends on the chip.

    So both are timed on this machine, once for each doubling of the rows.
    """

    def __init__(self, follows_timings: bool) -> None:
        self._unpacks: dict[int, bool] = {}
        self._follows_timings = follows_timings

    def unpacking_pays(self, matrix: Matrix, rows: int) -> bool:
        if rows < _FEWEST_ROWS or matrix.scales is None or not self._follows_timings:
            return False
        size = 1 << rows.bit_length() - 1
        if size not in self._unpacks:
            x = mx.ones((size, matrix.dense().shape[1]), matrix.dtype)
            packed, unpacked = list[float](), list[float]()
            while len(packed) < _TRIALS and (len(packed) < 2 or sum(packed) < _MOST_SECONDS):
                packed.append(_seconds(lambda: matrix(x)))
                unpacked.append(_seconds(lambda: x @ matrix.dense().T))
            self._unpacks[size] = min(unpacked) < _MARGIN * min(packed)
        return self._unpacks[size]
