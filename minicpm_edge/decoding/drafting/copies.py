"""Guesses from the context itself: what followed the last time that these tokens appeared."""

from collections.abc import Iterable

import numpy as np

from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses, chain_parents

MAX_COPY = 31
_LONGEST_MATCH = 64
# The long key finds the right place among many that end alike; the short one finds any.
_KEY_LENGTHS = (8, 3)


class CopyIndex:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._next: dict[tuple[int, ...], int] = {}  # an n-gram to the place after its latest use
        self.extend(tokens)

    def extend(self, new: Iterable[int]) -> None:
        tokens = self._tokens
        for token in new:
            for length in _KEY_LENGTHS:
                self._next[tuple(tokens[-length:])] = len(tokens)
            tokens.append(token)

    def guess(self) -> Guesses:
        tokens = self._tokens
        source = next(filter(None, (self._next.get(tuple(tokens[-length:])) for length in _KEY_LENGTHS)), None)
        if source is None:
            return NOTHING
        matched = 0
        while matched < min(source, _LONGEST_MATCH) and tokens[source - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        # A copy that reaches the present goes round again, as the text that it predicts would.
        period = len(tokens) - source
        copied = [tokens[source + index % period] for index in range(MAX_COPY)]
        run = np.minimum(matched + np.arange(MAX_COPY), _LONGEST_MATCH)
        evidence = np.stack([np.ones(MAX_COPY), np.log(run / 8)], axis=1)
        return Guesses("copy", copied, chain_parents(MAX_COPY), evidence)
