"""The API. Every method may be called from any thread."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from minicpm_edge.channel import Channel
from minicpm_edge.errors import Error, InputError, ModelError
from minicpm_edge.events import ModelInfo, Progress, Reply
from minicpm_edge.options import Options
from minicpm_edge.stream import Stream, acollect, collect
from minicpm_edge.worker import EXITING, MLX_THREAD, TEXT_THREAD, without_locals

if TYPE_CHECKING:
    from minicpm_edge.chat import Chat
    from minicpm_edge.loading import Loaded
    from minicpm_edge.request import Request

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def _release_later(loaded: "Loaded") -> None:
    with suppress(Error):  # At exit, the threads may have stopped already.
        MLX_THREAD.submit(loaded.release)


class Engine:
    """A loaded model and its draft. Make one with `Engine.load`."""

    def __init__(self, loaded: "Loaded") -> None:
        self._loaded = loaded
        self._lock = threading.RLock()
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._closed = False
        weakref.finalize(self, _release_later, loaded)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] = "4bit",
        *,
        draft: str | os.PathLike[str] = "auto",
        precision: Literal["native", "float32"] | None = None,
        draft_bits: int | None = None,
        revision: str | None = None,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        offline: bool = False,
        progress: Callable[[Progress], object] | None = None,
    ) -> Self:
        """Fetch what is missing, check it and load it. `progress` runs on this thread, and may abort by raising."""
        try:
            from minicpm_edge.loading import LoadOptions, load
        except ImportError as cause:
            raise ModelError(
                f"MLX or another dependency cannot be loaded ({cause}). Run `minicpm-edge doctor`."
            ) from cause
        if progress is not None and not callable(progress):
            raise InputError(f"progress must be a function, not {progress!r}.")
        options = LoadOptions(
            model=model,
            draft=draft,
            precision=precision,
            draft_bits=draft_bits,
            revision=revision,
            max_context=max_context,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
            offline=offline,
        )
        return cls(load(options, progress or (lambda step: None)))

    @property
    def info(self) -> ModelInfo:
        return self._loaded.info

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Start a reply, and return at once. Bad options raise here; a prompt that is too long, on reading."""
        return Stream(self._submit(prompt, options, Channel()))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        return collect(self.stream(prompt, **options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        return await acollect(self.stream(prompt, **options))

    def count_tokens(self, prompt: Prompt, **options: Unpack[Options]) -> int:
        """The length of the prompt as the model would read it, with its template, `think` and `tools`."""
        prompter = self._loaded.prompter
        return len(prompter.encode(prompter.check(prompt, options)))

    def chat(self, *, system: str | None = None, messages: Sequence[Mapping[str, Any]] | None = None) -> "Chat":
        from minicpm_edge.chat import Chat

        return Chat(self, system=system, messages=messages)

    def load_chat(self, path: str | os.PathLike[str]) -> "Chat":
        from minicpm_edge.text.saved import load_messages

        return self.chat(messages=load_messages(path))

    def close(self) -> None:
        """Cancel all requests, and give the memory back."""
        with self._lock:
            self._closed = True
            channels = list(self._channels)
        for channel in channels:
            channel.cancel()
        if not EXITING.is_set():
            MLX_THREAD.call(self._loaded.release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, prompt: Prompt, options: Mapping[str, Any], channel: Channel, owner: Hashable = None) -> Channel:
        question = self._loaded.prompter.check(prompt, options)

        def prepare() -> None:
            try:
                if not channel.finished:
                    request = self._loaded.prompter.prepare(question, owner)
                    MLX_THREAD.submit(lambda: self._answer(request, channel))
            except BaseException as error:
                channel.finish(error)

        with self._lock:
            if self._closed:
                raise Error("This engine is closed. Load another with Engine.load().")
            self._channels.add(channel)
            TEXT_THREAD.submit(prepare)
        return channel

    def _answer(self, request: "Request", channel: Channel) -> None:
        if EXITING.is_set():
            channel.cancel()
        if not channel.start():
            return
        try:
            assert self._loaded.runtime
            reply = self._loaded.runtime.answer(request, channel.put, lambda: channel.cancelled or EXITING.is_set())
        except BaseException as cause:
            error = ModelError(
                f"{self.info.model} failed while writing a reply ({type(cause).__name__}: {cause}). "
                "The engine is still usable. If memory ran out, lower max_context."
            )
            error.__cause__ = without_locals(cause)
            channel.finish(error)
        else:
            channel.finish(reply)
