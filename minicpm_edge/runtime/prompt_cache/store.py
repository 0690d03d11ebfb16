"""Moves contexts between memory and disk. The MLX thread only copies a block at a time, between passes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from time import perf_counter

import mlx.core as mx
import numpy as np

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.sequence import Sequence
from minicpm_edge.errors import Error
from minicpm_edge.prefixes import common_prefix
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prefix_steps import PrefixSteps
from minicpm_edge.runtime.prompt_cache import blocks
from minicpm_edge.runtime.prompt_cache.blocks import Link
from minicpm_edge.runtime.prompt_cache.folder import BLOCK, CacheFolder
from minicpm_edge.runtime.threads import DISK_THREAD, MLX_THREAD

_SHORTEST_STORED, _LEAST_GAIN = 256, 16
_BYTES_A_STEP = 50_000_000
_MAX_WAITING = 64
_HEADER_BYTES = 1024


class Store:
    def __init__(self, folder: CacheFolder, budget: int, identity: str, memory: int) -> None:
        """A context that waits to be written stays in memory, even if the pool evicts it.

        `memory` limits their total size.
        """
        self._folder, self._budget, self._memory = folder, budget, memory
        self._identity = f"{identity}/{mx.default_device()}/{getattr(mx, '__version__', '')}"
        self._nobody = Owner()  # the owner of contexts that belong to no chat
        self._token_seconds = 0.0
        self.waiting: list[Context] = []

    def restore(self, sequence: Sequence, steps: PrefixSteps | None, prefill_seconds: float | None) -> Iterator[None]:
        """Gives a sequence as much of its prompt as the disk has. It yields between batches of blocks."""
        context = sequence.context
        tokens = context.tokens + sequence.pending[:-1]  # The last token needs a pass in any case, for its logits.
        if len(tokens) - context.length < _LEAST_GAIN:
            return
        if prefill_seconds is not None and prefill_seconds < self._token_seconds:
            self._token_seconds *= 0.9  # The disk may only have been busy.
            return
        chains = (blocks.stored_prefix(self._folder, f"{self._identity}/{d}", tokens) for d in {True, context.drafting})
        links = max(chains, key=lambda links: links[-1].end if links else 0)
        if links and steps:
            links = blocks.up_to(links, steps.round_down(links[-1].end, links[-1].ends_its_context))
        if not links or links[-1].end - context.length < _LEAST_GAIN:
            return
        self._folder.touch([link.name for link in links])
        began, rows, size = perf_counter(), 0, 0
        for link in (link for link in links if link.end > context.length):
            if not (caches := blocks.read(self._folder, link)):
                break
            skip = context.length - link.start
            sequence.restore(len(link.tokens) - skip, [cache[:, :, skip : len(link.tokens)] for cache in caches])
            rows, size = rows + len(link.tokens) - skip, size + sum(cache.nbytes for cache in caches)
            if size > _BYTES_A_STEP:
                mx.eval(context.buffers)
                self._token_seconds = (perf_counter() - began) / rows
                yield
                began, rows, size = perf_counter(), 0, 0

    def save(self, context: Context, owner: Owner | None) -> None:
        held = sum(waiting.nbytes for waiting in {*self.waiting, context})
        has_space = not self.waiting or (held <= self._memory and len(self.waiting) < _MAX_WAITING)
        if context.length >= _SHORTEST_STORED and has_space:
            with suppress(Error):  # The process is exiting.
                drafted = context.draft_length == context.length
                DISK_THREAD.post(
                    partial(self._write, list(context.tokens), drafted, context.token_bytes, owner or self._nobody)
                )
                self.waiting.append(context)

    def _export(self, tokens: list[int], link: Link, drafted: bool) -> list[np.ndarray] | None:
        """On the MLX thread. The context may have been rewound for another request by now."""
        context = self.waiting[0]
        held = min(common_prefix(context.tokens, tokens), context.draft_length if drafted else context.length)
        return context.export(link.start, link.end, drafted) if held >= link.end else None

    def _write(self, tokens: list[int], drafted: bool, token_bytes: int, owner: Owner) -> None:
        """On the disk thread. A disk that is full or read-only costs only the entry."""
        try:
            with suppress(OSError):
                self._write_chain(tokens, drafted, token_bytes, owner)
        finally:
            MLX_THREAD.call(lambda: self.waiting.pop(0) and None)

    def _write_chain(self, tokens: list[int], drafted: bool, token_bytes: int, owner: Owner) -> None:
        folder, names = self._folder, set(self._folder.names(BLOCK))
        links, outgrown = list(blocks.chain(f"{self._identity}/{drafted}", tokens)), []
        first_new = next((index for index, link in enumerate(links) if link.name not in names), None)
        for other in blocks.siblings(folder, names, links[first_new]) if first_new is not None else ():
            assert first_new is not None
            shared = common_prefix(other.tokens, links[first_new].tokens)
            if shared == len(links[first_new].tokens):
                # The stored block holds more tokens than this context does. Claiming it would keep those tokens after
                # their own chat is deleted.
                del links[first_new:]
                break
            if shared == len(other.tokens):
                outgrown.append(other.name)
        whole, new = [link.name for link in links], [link for link in links if link.name not in names]
        sizes = [len(link.tokens) * (token_bytes + 4) + _HEADER_BYTES for link in new]
        record = sum(map(len, whole)) + len(whole)
        free = folder.evict(min(sum(sizes) + record, self._budget), self._budget, set(whole)) - record
        if free < 0:
            return
        folder.claim(owner.name, whole)
        for file in list(owner.files):
            folder.link(owner.name, file)
        for link, size in zip(new, sizes, strict=True):
            if (free := free - size) < 0 or not (
                caches := MLX_THREAD.call(partial(self._export, tokens, link, drafted))
            ):
                break
            folder.write(link.name, blocks.packed(link, caches))
            folder.remove(outgrown)
        folder.touch(whole)
