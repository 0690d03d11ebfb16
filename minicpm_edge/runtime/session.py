"""One loaded pair. `Engine` and `Chat` are handles on it, and any thread may use it."""

import secrets
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, Self, TypeVar

from minicpm_edge.checkpoint.pair import Pair
from minicpm_edge.errors import CLOSED, Error
from minicpm_edge.events import Memory, ModelInfo
from minicpm_edge.kernels.interface import Kernels
from minicpm_edge.runtime.channel import Channel, cancelled_reply
from minicpm_edge.runtime.generation import Generation
from minicpm_edge.runtime.loaded_models import clear_memory
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from minicpm_edge.runtime.prompter import Prompter
from minicpm_edge.runtime.request import CheckedRequest
from minicpm_edge.runtime.scheduler import Scheduler
from minicpm_edge.runtime.threads import DISK_THREAD, MLX_THREAD, TEXT_THREAD, Process, check_not_forked, on_a_worker
from minicpm_edge.text.prompt.inputs import Prompt
from minicpm_edge.text.prompt.messages import Message

T = TypeVar("T")


def _unload_later(scheduler: Scheduler) -> None:
    with suppress(Error):  # The process is exiting, or is a fork.
        MLX_THREAD.post(scheduler.unload)


class LocalSession:
    def __init__(
        self,
        info: ModelInfo,
        pair: Pair,
        kernels: Kernels,
        prompter: Prompter,
        scheduler: Scheduler,
        cache_folder: CacheFolder | None,
        has_loaded: Callable[[Pair], bool],
    ) -> None:
        self.kernels, self.cache_folder, self.has_loaded = kernels, cache_folder, has_loaded
        self.info, self.pair, self.prompter, self._scheduler = info, pair, prompter, scheduler
        self._partition, self._connection, self._closed = "", "", False
        weakref.finalize(self, _unload_later, scheduler)

    def inside(self, look: Callable[[Scheduler], T]) -> T:
        """Run a function on the MLX thread, between two passes."""
        return MLX_THREAD.call(lambda: look(self._scheduler))

    def isolated(self, partition: str) -> Self:
        """A session on the same weights.

        Its requests are batched with this one's, but never share a cache with them.
        """
        other = self.for_connection(None)
        other.prompter, other._partition = self.prompter.isolated(), partition
        return other

    def for_connection(self, cache_folder: CacheFolder | None) -> Self:
        """A copy with another disk cache, and its own share of the slots. Only the original session needs closing."""
        other = copy(self)
        other.cache_folder, other._connection = cache_folder, secrets.token_hex(8)
        return other

    def running(self) -> int:
        """How many requests have a slot, counting all the sessions on these weights."""
        return self.inside(lambda scheduler: len(scheduler.admission.running))

    def check(self, prompt: Prompt, options: Mapping[str, Any], owner: Owner | None = None) -> CheckedRequest:
        check_not_forked()
        if self._closed:
            raise Error(CLOSED)
        return self.prompter.check(prompt, options, owner)

    def submit(self, request: CheckedRequest, channel: Channel, writes: bool = True) -> Channel:
        request = replace(
            request,
            partition=self._partition,
            connection=self._connection,
            cache_folder=self.cache_folder,
            writes=writes,
            grammar=request.grammar if writes else None,
        )
        if request.grammar:
            # Compiling may be slow, and must hold up no other request.
            compiling = self.prompter.grammars.compiling(request.grammar.source)
            compiling.add_done_callback(lambda done: self._post(replace(request, compiled=done), channel))
        else:
            self._post(request, channel)
        return channel

    def _post(self, request: CheckedRequest, channel: Channel) -> None:
        try:
            TEXT_THREAD.post(lambda: self._prepare(request, channel))
        except Error as error:  # The process is exiting.
            channel.finish(error)

    def _prepare(self, request: CheckedRequest, channel: Channel) -> None:
        if channel.cancelled or self._closed:
            channel.finish(cancelled_reply())
            return
        try:
            prepared = self.prompter.prepare(request)
            generation = Generation(prepared, channel, self.prompter.tokenizer, bool(self.pair.draft))
            channel.window, channel.handed_over = prepared.window, True
            MLX_THREAD.post(lambda: self._add(generation))
        except BaseException as error:
            channel.finish(error)

    def _add(self, generation: Generation) -> None:
        if self._closed:
            generation.channel.finish(cancelled_reply())
        else:
            self._scheduler.add(generation)

    def count(self, prompt: Prompt, options: Mapping[str, Any]) -> int:
        return self.prompter.count(prompt, options)

    def tokenize(self, text: str) -> list[int]:
        return self.prompter.tokenizer.encode(text)

    def detokenize(self, ids: list[int]) -> str:
        return self.prompter.tokenizer.decode(ids)

    def reply_ids(self, messages: list[Message]) -> dict[str, list[Any]]:
        return self.prompter.tokenization_cache.unusual_reply_ids(messages)

    def restore_reply_ids(self, messages: list[Message], saved: Any) -> None:
        self.prompter.tokenization_cache.restore_reply_ids(messages, saved)

    def link(self, owner: Owner) -> None:
        if self.cache_folder:
            self.cache_folder.link(owner.name, owner.files[-1])

    def forget(self, owner: Owner) -> None:
        """Drop all that is cached for a chat, and for others that were opened from the same files."""
        self.drop(lambda other: other is not None and other.is_same_chat(owner))
        if self.cache_folder:
            self.cache_folder.forget_chat(owner.name, owner.files)

    def drop(self, should_drop: Callable[[Owner | None], bool], thoroughly: bool = False) -> None:
        """Drops cached contexts from memory. When it returns, none of them is still waiting to be written to disk."""
        self.prompter.tokenization_cache.clear(reply_ids=thoroughly)
        if thoroughly:
            self.prompter.grammars.clear()
        self.inside(lambda scheduler: scheduler.drop(self._partition, should_drop, thoroughly))
        DISK_THREAD.call(lambda: None)

    def memory(self) -> Memory:
        return self.inside(Scheduler.memory)

    def unload(self) -> None:
        self._release(lambda: None)

    def close(self) -> None:
        """Cancel all requests, and give the memory back."""
        self._closed = True

        def cancel() -> None:
            for generation in self._scheduler.admission.generations:
                generation.channel.cancel()

        self._release(cancel)

    def _release(self, first: Callable[[], None]) -> None:
        if Process.exiting or Process.forked:
            return
        MLX_THREAD.post(first)
        MLX_THREAD.post(self._scheduler.unload)
        if not on_a_worker():  # A finalizer on one of our threads would be waiting for itself.
            MLX_THREAD.call(lambda: None)
            if DISK_THREAD.thread:
                DISK_THREAD.call(lambda: None)
                MLX_THREAD.call(clear_memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
