"""The one owner of a conversation's tokens, the target's cache and the draft's context."""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from minicpm_edge.models.cache import KVCache
from minicpm_edge.models.draft import Draft
from minicpm_edge.models.target import Target, TargetOutput

PREFILL_CHUNK = 512
# Taps wait to be projected together, so that a paused draft costs next to nothing.
_MAX_WAITING_TAPS = 64


class Context:
    def __init__(self, target: Target, draft: Draft | None) -> None:
        self.target, self.draft = target, draft
        self.tokens: list[int] = []  # those that the target has processed
        self.drafting = draft is not None  # whether new tokens also extend the draft's context
        self.draft_length = 0
        self.target_cache = KVCache(target.config, target.dtype)
        self.draft_cache = KVCache(draft.config, target.dtype) if draft else None
        self._taps: list[mx.array] = []  # of the tokens past `draft_length`

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def _caches(self) -> list[KVCache]:
        return [self.target_cache] + ([self.draft_cache] if self.draft_cache else [])

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches)

    def rewind(self, length: int) -> None:
        self._absorb_taps()
        del self.tokens[length:]
        self.draft_length = min(self.draft_length, length)

    def fork(self, length: int, room: int) -> "Context":
        """A copy of the first `length` tokens, with room for `room`."""
        copy = Context(self.target, self.draft)
        copy.tokens, copy.draft_length = self.tokens[:length], min(self.draft_length, length)
        for mine, theirs, kept in zip(self._caches, copy._caches, (length, copy.draft_length), strict=False):
            if kept:
                theirs.fill_from(mine, kept, room)
        copy.settle()
        return copy

    def run(self, tokens: mx.array, parents: Sequence[int] = (), skip: int = 0) -> TargetOutput:
        """Run the target on rows that `keep` may then add. `skip` leaves room for a pass still in flight."""
        tapped = self.draft.config.target_layer_ids if self.draft and self.drafting else ()
        return self.target(tokens, self.target_cache, self.length + skip, parents, tapped)

    def keep(self, run: TargetOutput, tokens: Sequence[int], rows: Sequence[int] | None = None) -> None:
        """Add the tokens that these rows of a pass held; by default, its first rows."""
        path = None if rows is None or rows[-1] == len(rows) - 1 else mx.array(list(rows))
        if path is not None:
            # From the pass and not from the cache: a buffer that is being read cannot be written in place.
            moved = mx.split(mx.take(mx.concatenate(run.written), path, axis=2), len(run.written))
            for layer, (keys, values) in enumerate(zip(moved[0::2], moved[1::2], strict=True)):
                self.target_cache.write(layer, self.length, keys, values)
        self.tokens.extend(tokens)
        if run.taps is not None:
            self._taps.append(run.taps[: len(tokens)] if path is None else run.taps[path])
            if self.length - self.draft_length >= _MAX_WAITING_TAPS:
                self._absorb_taps()
                mx.async_eval([(cache.keys, cache.values) for cache in self._caches[1:]])

    def prefill(self, tokens: Sequence[int]) -> Iterator[mx.array | None]:
        """Add tokens, yielding after each chunk: None, and at last the logits of the final token."""
        end = self.length + len(tokens)
        for cache in self._caches if self.drafting else self._caches[:1]:
            cache.reserve(end)
        done = 0
        while done < len(tokens):
            chunk = tokens[done : done + self._chunk_size()]
            done += len(chunk)
            run = self.run(mx.array(list(chunk)))
            self.keep(run, chunk)
            if done == len(tokens):
                yield self.target.logits(run.hidden[-1:])
            else:
                del run
                self.settle()
                yield None

    def _chunk_size(self) -> int:
        if mx.default_device().type == mx.gpu:
            return PREFILL_CHUNK
        # The CPU has no fused attention, and holds chunk x context scores for each head.
        return max(8, min(PREFILL_CHUNK, PREFILL_CHUNK * 2048 // (self.length + PREFILL_CHUNK)))

    def draft_block(self, anchor: int, window: int | None = None) -> mx.array:
        assert self.draft and self.draft_cache
        self._absorb_taps()
        return self.draft(anchor, self.draft_cache, self.length, window)

    def _absorb_taps(self) -> None:
        if self._taps and self.draft and self.draft_cache:
            self.draft.absorb(mx.concatenate(self._taps), self.draft_cache, self.draft_length)
            self._taps, self.draft_length = [], self.length

    def settle(self) -> None:
        """Finish all pending work, and give its scratch memory back."""
        self._absorb_taps()
        mx.eval([(cache.keys, cache.values) for cache in self._caches])
        mx.synchronize()
        mx.clear_cache()
