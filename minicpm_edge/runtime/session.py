"""One loaded pair. `Engine` and `Chat` are handles on it, and any thread may use it."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar

from minicpm_edge.checkpoint.pair import Pair
from minicpm_edge.errors import Error
from minicpm_edge.events import ModelInfo
from minicpm_edge.runtime.batcher import Batcher
from minicpm_edge.runtime.channel import Channel, cancelled_reply
from minicpm_edge.runtime.generation import Generation
from minicpm_edge.runtime.request import Prompter, Question
from minicpm_edge.runtime.threads import MLX_THREAD, TEXT_THREAD, Process, on_a_worker

T = TypeVar("T")


def _unload_later(batcher: Batcher) -> None:
    with suppress(Error):  # The process is exiting, or is a fork.
        MLX_THREAD.post(batcher.unload)


class Session:
    def __init__(self, info: ModelInfo, pair: Pair, prompter: Prompter, batcher: Batcher) -> None:
        self.info, self.pair, self.prompter, self._batcher = info, pair, prompter, batcher
        self._closed = False
        weakref.finalize(self, _unload_later, batcher)

    def inside(self, look: Callable[[Batcher], T]) -> T:
        """Run a function on the MLX thread, between two passes."""
        return MLX_THREAD.call(lambda: look(self._batcher))

    def submit(self, prompt: object, options: Mapping[str, Any], channel: Channel, owner: Hashable = None) -> Channel:
        if self._closed:
            raise Error("This engine is closed. Load another with Engine.load().")
        question = self.prompter.check(prompt, options)
        TEXT_THREAD.post(lambda: self._prepare(question, channel, owner))
        return channel

    def _prepare(self, question: Question, channel: Channel, owner: Hashable) -> None:
        if channel.cancelled or self._closed:
            channel.finish(cancelled_reply())
            return
        try:
            request = self.prompter.prepare(question, owner)
            generation = Generation(request, channel, self.prompter.tokenizer, bool(self.pair.draft))
            channel.handed_over = True
            MLX_THREAD.post(lambda: self._add(generation))
        except BaseException as error:
            channel.finish(error)

    def _add(self, generation: Generation) -> None:
        if self._closed:
            generation.channel.finish(cancelled_reply())
        else:
            self._batcher.add(generation)

    def close(self) -> None:
        """Cancel all requests, and give the memory back."""
        self._closed = True

        def close() -> None:
            for generation in self._batcher.admission.generations:
                generation.channel.cancel()
            self._batcher.unload()

        if not (Process.exiting or Process.forked):
            MLX_THREAD.post(close) if on_a_worker() else MLX_THREAD.call(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
