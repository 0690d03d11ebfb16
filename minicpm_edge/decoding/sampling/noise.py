"""Gumbel noise that depends only on the seed, the position and the token id."""

import hashlib
import struct

import mlx.core as mx

from minicpm_edge.kernels.interface import Kernels

# Noise is drawn for this many positions at a time, so that a round needs one slice and not eight draws.
_PAGE = 8


def random_key(seed: int, purpose: str, index: int) -> mx.array:
    digest = hashlib.blake2b(f"{seed}/{purpose}/{index}".encode(), digest_size=8).digest()
    return mx.array(list(struct.unpack("<II", digest)), dtype=mx.uint32)


class Noise:
    def __init__(self, kernels: Kernels, seed: int, vocab_size: int) -> None:
        self._kernels, self._seed, self._vocab_size = kernels, seed, vocab_size
        self._pages: dict[int, mx.array] = {}

    def rows(self, position: int, count: int) -> mx.array:
        """[count, vocab], for the tokens at `position` and after."""
        first, last = position // _PAGE, (position + count - 1) // _PAGE
        self._pages = {index: page for index, page in self._pages.items() if index >= first}
        pieces = []
        for index in range(first, last + 1):
            if index not in self._pages:
                key = random_key(self._seed, "target", index)
                self._pages[index] = self._kernels.gumbel(key, _PAGE, self._vocab_size)
            start = position - index * _PAGE
            pieces.append(self._pages[index][max(start, 0) : start + count])
        return mx.concatenate(pieces)
