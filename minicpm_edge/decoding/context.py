"""The tokens that the models have processed, with the target's KV cache and the draft's."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from minicpm_edge.kernels.interface import Segment
from minicpm_edge.models.cache import KVCache, refill
from minicpm_edge.models.draft import Draft
from minicpm_edge.models.target import Target

# The draft's cache is extended in batches of up to this many tokens, so that a paused draft costs almost nothing.
_MAX_UNPROJECTED = 64


class SegmentOutput(NamedTuple):
    """One context's share of a pass of the target."""

    logits: mx.array | None  # [wanted rows, vocab]
    aux_states: mx.array | None  # [rows, layers * hidden]: the auxiliary hidden states that the draft reads


class Context:
    def __init__(self, target: Target, draft: Draft | None) -> None:
        self.target, self.draft = target, draft
        self.tokens: list[int] = []  # the tokens that the target has processed
        self.drafting = draft is not None  # whether new tokens also extend the draft's context
        self.partition = ""  # only requests in the same partition may reuse this context
        self.caches = [KVCache(model.config, target.cache_dtype) for model in (target, draft) if model]
        self._projected = 0
        self._aux_states: list[mx.array] = []  # for the tokens that are not projected yet

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def draft_length(self) -> int:
        """How many of the tokens the draft knows."""
        return self.length if self._aux_states else self._projected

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
        project_aux_states([self])
        del self.tokens[length:]
        self._projected = min(self._projected, length)

    def fork(self, length: int, rows: int) -> "Context":
        """A copy of the first `length` tokens, with capacity for `rows`."""
        project_aux_states([self])
        copy = Context(self.target, self.draft)
        copy.tokens, copy._projected = self.tokens[:length], min(self._projected, length)
        count = 2 if copy._projected else 1
        refill(copy.caches[:count], self.caches[:count], length, rows)
        # Until it is evaluated, the copy refers to the source's buffers, and a write to those would duplicate them.
        mx.eval(copy.buffers)
        return copy

    def keep(self, output: SegmentOutput, tokens: Sequence[int]) -> None:
        """Adds tokens that a pass has processed. They must be the first rows of that pass."""
        self.tokens.extend(tokens)
        if output.aux_states is not None and tokens:
            self._aux_states.append(output.aux_states[: len(tokens)])
            if self.length - self._projected >= _MAX_UNPROJECTED:
                project_aux_states([self])

    def export(self, start: int, end: int, with_draft: bool) -> list[np.ndarray]:
        project_aux_states([self])
        return [cache.export(start, end) for cache in self._in_use(with_draft)]

    def append(self, tokens: Sequence[int], exported: Sequence[np.ndarray]) -> None:
        """Adds tokens without a pass, from the rows that `export` gave for them. The caller reserves the capacity."""
        for cache, rows in zip(self._in_use(self.drafting), exported, strict=False):
            cache.write_exported(self.length, rows)
        self.tokens.extend(tokens)
        self._projected = self.length if self.drafting else self._projected

    def settle(self) -> None:
        """Starts all pending work, so that the context keeps no arrays of its last pass alive."""
        project_aux_states([self])
        mx.async_eval(self.buffers)

    def hand_over_aux_states(self) -> tuple[list[mx.array], Segment]:
        segment = Segment(self.caches[1], self._projected, self.length - self._projected)
        aux_states, self._aux_states, self._projected = self._aux_states, [], self.length
        return aux_states, segment


def project_aux_states(contexts: Sequence[Context]) -> None:
    """Extends the draft's caches to cover all processed tokens, with one matrix product for all the contexts."""
    handed = [
        context.hand_over_aux_states()
        for context in contexts
        if context.draft and context.draft_length == context.length
    ]
    if waiting := [(aux_states, segment) for aux_states, segment in handed if aux_states]:
        assert contexts[0].draft
        segments = [segment for _, segment in waiting]
        contexts[0].draft.project(
            mx.concatenate([piece for aux_states, _ in waiting for piece in aux_states]), segments
        )
