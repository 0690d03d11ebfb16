"""The one owner of a conversation's tokens, the target's cache and the draft's context."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from minicpm_edge.kernels.interface import Segment
from minicpm_edge.models.cache import KVCache, refill
from minicpm_edge.models.draft import Draft
from minicpm_edge.models.target import Target

# Taps wait to be projected together, so that a paused draft costs next to nothing.
_MAX_WAITING_TAPS = 64


class SegmentOutput(NamedTuple):
    """One context's share of a pass of the target."""

    logits: mx.array | None  # [wanted rows, vocab]
    taps: mx.array | None  # [rows, taps * hidden]


class Context:
    def __init__(self, target: Target, draft: Draft | None) -> None:
        self.target, self.draft = target, draft
        self.tokens: list[int] = []  # those that the target has processed
        self.drafting = draft is not None  # whether new tokens also extend the draft's context
        self.caches = [KVCache(model.config, target.cache_dtype) for model in (target, draft) if model]
        self._absorbed = 0
        self._taps: list[mx.array] = []  # of the tokens past those

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def draft_length(self) -> int:
        """How many of the tokens the draft knows."""
        return self.length if self._taps else self._absorbed

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    @property
    def token_bytes(self) -> int:
        return sum(cache.token_bytes for cache in self.caches)

    @property
    def buffers(self) -> list[mx.array]:
        return [buffer for cache in self.caches for buffer in cache.buffers]

    def _in_use(self, with_draft: bool) -> list[KVCache]:
        return self.caches if with_draft else self.caches[:1]

    def reserve(self, rows: int) -> None:
        if short := [cache for cache in self._in_use(self.drafting) if cache.capacity < rows]:
            refill(short, short, max(cache.capacity for cache in short), rows)

    def rewind(self, length: int) -> None:
        absorb_taps([self])
        del self.tokens[length:]
        self._absorbed = min(self._absorbed, length)

    def fork(self, length: int, rows: int) -> "Context":
        """A copy of the first `length` tokens, with room for `rows`."""
        absorb_taps([self])
        copy = Context(self.target, self.draft)
        copy.tokens, copy._absorbed = self.tokens[:length], min(self._absorbed, length)
        count = 2 if copy._absorbed else 1
        refill(copy.caches[:count], self.caches[:count], length, rows)
        mx.eval(copy.buffers)  # Until then the copy holds the source's buffers, and a write would duplicate them.
        return copy

    def keep(self, output: SegmentOutput, tokens: Sequence[int]) -> None:
        """Add the tokens that the first rows of a pass held."""
        self.tokens.extend(tokens)
        if output.taps is not None and tokens:
            self._taps.append(output.taps[: len(tokens)])
            if self.length - self._absorbed >= _MAX_WAITING_TAPS:
                absorb_taps([self])

    def export(self, start: int, end: int, with_draft: bool) -> list[np.ndarray]:
        absorb_taps([self])
        return [cache.export(start, end) for cache in self._in_use(with_draft)]

    def append(self, tokens: Sequence[int], exported: Sequence[np.ndarray]) -> None:
        """Add tokens without a pass, from what `export` gave for them. Room for them has been reserved."""
        for cache, rows in zip(self._in_use(self.drafting), exported, strict=False):
            cache.write_exported(self.length, rows)
        self.tokens.extend(tokens)
        self._absorbed = self.length if self.drafting else self._absorbed

    def settle(self) -> None:
        """Start all pending work, so that the context holds on to nothing of its last pass."""
        absorb_taps([self])
        mx.async_eval(self.buffers)

    def hand_over_taps(self) -> tuple[list[mx.array], Segment]:
        segment = Segment(self.caches[1], self._absorbed, self.length - self._absorbed)
        taps, self._taps, self._absorbed = self._taps, [], self.length
        return taps, segment


def absorb_taps(contexts: Sequence[Context]) -> None:
    """Bring the drafts' contexts up to date, all in one product."""
    handed = [
        context.hand_over_taps() for context in contexts if context.draft and context.draft_length == context.length
    ]
    if waiting := [(taps, segment) for taps, segment in handed if taps]:
        assert contexts[0].draft
        segments = [segment for _, segment in waiting]
        contexts[0].draft.absorb(mx.concatenate([piece for taps, _ in waiting for piece in taps]), segments)
