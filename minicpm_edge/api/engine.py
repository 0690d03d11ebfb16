"""The API. Every method may be called from any thread."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from minicpm_edge.api.chat import Chat
from minicpm_edge.api.stream import Stream, acollect, collect
from minicpm_edge.errors import InputError, ModelError
from minicpm_edge.events import ModelInfo, Progress, Reply
from minicpm_edge.options import LOADING, Options, Settled, check_options
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.text.saved import load_messages

if TYPE_CHECKING:
    from minicpm_edge.runtime.session import Session

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def open_session(options: Mapping[str, Any], progress: Callable[[Progress], object] | None = None) -> "Session":
    try:
        from minicpm_edge.runtime.loading import load
    except ImportError as cause:
        raise ModelError(f"MLX or another dependency cannot be loaded ({cause}). Run `minicpm-edge doctor`.") from cause
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function, not {progress!r}.")
    return load(Settled(LOADING, check_options(options, LOADING)), progress or (lambda step: None))


class Engine:
    """A loaded model and its draft. Make one with `Engine.load`."""

    def __init__(self, session: "Session") -> None:
        self._session = session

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
        max_concurrent: int | None = 8,
        cache_dir: str | os.PathLike[str] | None = None,
        offline: bool = False,
        progress: Callable[[Progress], object] | None = None,
    ) -> Self:
        """Fetch what is missing, check it and load it. `progress` runs on this thread, and may abort by raising."""
        given = locals()
        return cls(open_session({name: given[name] for name in LOADING}, progress))

    @property
    def info(self) -> ModelInfo:
        return self._session.info

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Start a reply, and return at once. Bad options raise here; a prompt that is too long, on reading."""
        return Stream(self._session.submit(prompt, options, Channel()))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        return collect(self.stream(prompt, **options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        return await acollect(self.stream(prompt, **options))

    def count_tokens(self, prompt: Prompt, **options: Unpack[Options]) -> int:
        """The length of the prompt as the model would read it, with its template, `think` and `tools`."""
        prompter = self._session.prompter
        return len(prompter.encode(prompter.check(prompt, options)))

    def chat(self, *, system: str | None = None, messages: Sequence[Mapping[str, Any]] | None = None) -> Chat:
        return Chat(self._session, system=system, messages=messages)

    def load_chat(self, path: str | os.PathLike[str]) -> Chat:
        return self.chat(messages=load_messages(path))

    def close(self) -> None:
        """Cancel all requests, and give the memory back."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
