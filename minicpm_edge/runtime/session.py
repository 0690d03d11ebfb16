"""One loaded pair. `Engine` and `Chat` are handles on it, and any thread may use it."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self, TypeVar

from minicpm_edge.checkpoint.pair import Pair
from minicpm_edge.errors import Error
from minicpm_edge.events import Memory, ModelInfo
from minicpm_edge.kernels.interface import Kernels
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.runtime.batcher import Batcher
from minicpm_edge.runtime.channel import Channel, cancelled_reply
from minicpm_edge.runtime.generation import Generation
from minicpm_edge.runtime.loaded_models import clear_memory
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from minicpm_edge.runtime.prompter import Prompter
from minicpm_edge.runtime.request import Request
from minicpm_edge.runtime.threads import DISK_THREAD, MLX_THREAD, TEXT_THREAD, Process, check_not_forked, on_a_worker

T = TypeVar("T")


def _unload_later(batcher: Batcher) -> None:
    with suppress(Error):  # The process is exiting, or is a fork.
        MLX_THREAD.post(batcher.unload)


class Session:
    def __init__(
        self,
        info: ModelInfo,
        pair: Pair,
        kernels: Kernels,
        prompter: Prompter,
        batcher: Batcher,
        cache_folder: CacheFolder | None,
    ) -> None:
        self.kernels, self.cache_folder = kernels, cache_folder
        self.info, self.pair, self.prompter, self._batcher = info, pair, prompter, batcher
        self._closed = False
        weakref.finalize(self, _unload_later, batcher)

    @property
    def peer_precision(self) -> str:
        """The precision at which MLX's own operations do best on these weights, for programs that have no others."""
        return self.info.precision if isinstance(self.kernels, MlxKernels) else "float32"

    def inside(self, look: Callable[[Batcher], T]) -> T:
        """Run a function on the MLX thread, between two passes."""
        return MLX_THREAD.call(lambda: look(self._batcher))

    def check_open(self) -> None:
        check_not_forked()
        if self._closed:
            raise Error("This engine is closed. Load another with Engine.load().")

    def submit(self, request: Request, channel: Channel) -> Channel:
        self.check_open()
        if request.grammar:
            # Compiling may be slow, and must hold up no other request.
            compiling = self.prompter.vocabulary.compiling(request.grammar.source)
            compiling.add_done_callback(lambda done: self._post(replace(request, compiled=done), channel))
        else:
            self._post(request, channel)
        return channel

    def _post(self, request: Request, channel: Channel) -> None:
        try:
            TEXT_THREAD.post(lambda: self._prepare(request, channel))
        except Error as error:  # The process is exiting.
            channel.finish(error)

    def _prepare(self, request: Request, channel: Channel) -> None:
        if channel.cancelled or self._closed:
            channel.finish(cancelled_reply())
            return
        try:
            prepared = self.prompter.prepare(request)
            generation = Generation(prepared, channel, self.prompter.tokenizer, bool(self.pair.draft))
            channel.handed_over = True
            MLX_THREAD.post(lambda: self._add(generation))
        except BaseException as error:
            channel.finish(error)

    def _add(self, generation: Generation) -> None:
        if self._closed:
            generation.channel.finish(cancelled_reply())
        else:
            self._batcher.add(generation)

    def forget(self, owner: Owner) -> None:
        """Drop all that is cached for a chat, and for others that were opened from the same files."""
        self.prompter.tokenization_cache.clear()
        self.inside(lambda batcher: batcher.drop(owner))
        if folder := self.cache_folder:
            # On the thread that writes, and so after whatever of the chat waits to be written.
            DISK_THREAD.call(lambda: folder.forget({owner.name}.union(*map(folder.owners_of, owner.files))))

    def memory(self) -> Memory:
        return self.inside(Batcher.memory)

    def unload(self) -> None:
        self._release(lambda: None)

    def close(self) -> None:
        """Cancel all requests, and give the memory back."""
        self._closed = True

        def cancel() -> None:
            for generation in self._batcher.admission.generations:
                generation.channel.cancel()

        self._release(cancel)

    def _release(self, first: Callable[[], None]) -> None:
        if Process.exiting or Process.forked:
            return
        MLX_THREAD.post(first)
        MLX_THREAD.post(self._batcher.unload)
        if not on_a_worker():  # A finalizer on one of our threads would be waiting for itself.
            MLX_THREAD.call(lambda: None)
            if self.cache_folder:
                DISK_THREAD.call(lambda: None)
                MLX_THREAD.call(clear_memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
