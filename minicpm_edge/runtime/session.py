"""One loaded pair. `Engine` and `Chat` are handles on it, and any thread may use it."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar

from minicpm_edge.checkpoint.pair import Pair
from minicpm_edge.errors import Error
from minicpm_edge.events import ModelInfo
from minicpm_edge.runtime.batcher import Batcher
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.request import Prompter
from minicpm_edge.runtime.threads import EXITING, MLX_THREAD, TEXT_THREAD

T = TypeVar("T")


def _release_later(batcher: Batcher) -> None:
    with suppress(Error):  # At exit, the threads may have stopped already.
        MLX_THREAD.submit(batcher.release)


class Session:
    def __init__(self, info: ModelInfo, pair: Pair, prompter: Prompter, batcher: Batcher) -> None:
        self.info, self.pair, self.prompter, self._batcher = info, pair, prompter, batcher
        self._lock = threading.RLock()
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._closed = False
        weakref.finalize(self, _release_later, batcher)

    def inside(self, look: Callable[[Batcher], T]) -> T:
        """Run a function on the MLX thread, between two passes."""
        return MLX_THREAD.call(lambda: look(self._batcher))

    def submit(self, prompt: object, options: Mapping[str, Any], channel: Channel, owner: Hashable = None) -> Channel:
        question = self.prompter.check(prompt, options)

        def prepare() -> None:
            try:
                if not channel.finished:
                    request = self.prompter.prepare(question, owner)
                    MLX_THREAD.submit(lambda: self._batcher.answer(request, channel))
            except BaseException as error:
                channel.finish(error)

        with self._lock:
            if self._closed:
                raise Error("This engine is closed. Load another with Engine.load().")
            self._channels.add(channel)
            TEXT_THREAD.submit(prepare)
        return channel

    def close(self) -> None:
        with self._lock:
            self._closed = True
            channels = list(self._channels)
        for channel in channels:
            channel.cancel()
        if not EXITING.is_set():
            MLX_THREAD.call(self._batcher.release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
