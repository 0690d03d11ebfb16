"""An engine that speaks a script, for an app's own tests. It has no weights, and does not import MLX."""

import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from minicpm_edge.api.engine import Engine
from minicpm_edge.errors import CLOSED, ContextError, Error, InputError
from minicpm_edge.events import (
    FinishReason,
    Memory,
    ModelInfo,
    Notice,
    Prefill,
    Reasoning,
    Reply,
    Stats,
    Text,
    ToolCall,
)
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.text.call_order import arrange
from minicpm_edge.text.declarations import tool_schemas
from minicpm_edge.text.messages import Message
from minicpm_edge.text.prompts import Prompt
from minicpm_edge.text.splitter import new_call

__all__ = ["Request", "ScriptedEngine", "call"]

Part = str | Reasoning | ToolCall | Notice | Exception
Said = Text | Reasoning | ToolCall | Notice
_TOKEN = re.compile(r"\s?[!-~]{1,12}|.", re.DOTALL)


def call(name: str, /, **arguments: Any) -> ToolCall:
    return new_call(name, arguments)


@dataclass(frozen=True)
class Request:
    """What the model was asked. `tools` are names, and a raw prompt is one user message."""

    messages: list[dict[str, Any]]
    options: dict[str, Any]
    tools: list[str]
    prefix: str = field(default="", repr=False)


class _Script:
    """The seam's third side. A token is a short word, or any other character."""

    def __init__(self, replies: Sequence[Part | Sequence[Part]], max_context: int, seconds_per_token: float) -> None:
        self._replies = deque(reply if isinstance(reply, list | tuple) else [reply] for reply in replies)
        if odd := [part for reply in self._replies for part in reply if not isinstance(part, Part)]:
            raise InputError(f"A script cannot hold {odd[0]!r}. Give text, calls, Reasoning, Notice or an exception.")
        self._pause, self._closed, self._lock = seconds_per_token, False, threading.Lock()
        self._ids: dict[str, int] = {}
        self.requests: list[Request] = []
        self.info = ModelInfo(
            model="scripted",
            revision=None,
            draft=None,
            draft_revision=None,
            precision="native",
            max_context=max_context,
            cache_bytes=0,
            demo=False,
            can_think=True,
            can_call_tools=True,
            notices=(),
            longest_context=max_context,
            vocab_size=2**31,
        )

    def check(self, prompt: Prompt, options: Mapping[str, Any], owner: Owner | None = None) -> Request:
        if self._closed:
            raise Error(CLOSED)
        if prompt.too_long:
            raise self._too_long(prompt.too_long)
        raw = {"role": "user", "content": prompt.text or self.detokenize(list(prompt.ids))}
        tools = list(tool_schemas(options.get("tools", ())))
        return Request(arrange(prompt.entries) or [raw], dict(options), tools, options.get("prefix", ""))

    def _too_long(self, size: str) -> ContextError:
        return ContextError(f"The prompt has {size}, and the context holds {self.info.max_context:,}. Shorten it.")

    def _length(self, request: Request) -> int:
        texts = [*(message["content"] for message in request.messages), *map(repr, request.options.get("tools", ()))]
        return sum(len(_TOKEN.findall(text)) for text in texts)

    def submit(self, request: Request, channel: Channel, writes: bool = True) -> Channel:
        parts: Sequence[Any] = ()
        if (length := self._length(request)) >= self.info.max_context:
            parts = [self._too_long(f"{length:,} tokens")]
        elif writes:
            with self._lock:
                self.requests.append(request)
                ended = Error(f"The script has no reply for request {len(self.requests)}. Add one.")
                parts = self._replies.popleft() if self._replies else [ended]
        channel.handed_over = True
        threading.Thread(target=self._speak, args=(request, parts, length, channel), daemon=True).start()
        return channel

    def _pieces(self, parts: Sequence[Part]) -> Iterator[Said]:
        for part in parts:
            if isinstance(part, Exception):
                raise part
            if isinstance(part, str):
                yield from map(Text, _TOKEN.findall(part))
            elif isinstance(part, Reasoning):
                yield from map(Reasoning, _TOKEN.findall(part.text))
            else:
                yield part

    def _speak(self, request: Request, parts: Sequence[Part], length: int, channel: Channel) -> None:
        said: list[Said] = []
        reason: FinishReason = "stop"
        most = min(request.options.get("max_tokens", self.info.max_context), self.info.max_context - length)
        channel.put(Prefill(length, length))
        try:
            for piece in self._pieces(parts):
                time.sleep(self._pause)
                if (stopped := channel.cancelled or self._closed) or len(said) >= most:
                    reason = "cancelled" if stopped else "length"
                    break
                said.append(piece)
                channel.put(piece)
        except Exception as error:
            channel.finish(error)
            return
        calls = [piece for piece in said if isinstance(piece, ToolCall)]
        tokens = [self._id(piece.name if isinstance(piece, ToolCall) else piece.text) for piece in said]
        channel.finish(
            Reply(
                text="".join(piece.text for piece in said if isinstance(piece, Text)),
                reasoning="".join(piece.text for piece in said if isinstance(piece, Reasoning)),
                tool_calls=calls,
                tokens=tokens,
                finish_reason="tool_calls" if calls and reason == "stop" else reason,
                stats=Stats(prompt_tokens=length, completion_tokens=len(tokens)),
                notices=[piece.text for piece in said if isinstance(piece, Notice)],
            )
        )

    def _id(self, token: str) -> int:
        with self._lock:
            return self._ids.setdefault(token, len(self._ids))

    def count(self, prompt: Prompt, options: Mapping[str, Any]) -> int:
        return self._length(self.check(prompt, options))

    def tokenize(self, text: str) -> list[int]:
        return list(map(self._id, _TOKEN.findall(text)))

    def detokenize(self, ids: list[int]) -> str:
        tokens = dict(enumerate(list(self._ids)))
        return "".join(tokens.get(token, "") for token in ids)

    def spellings(self, messages: list[Message]) -> dict[str, list[Any]]:
        return {}

    def memory(self) -> Memory:
        return Memory(0, 0)

    def _holds_nothing(self, *arguments: Any, **named: Any) -> None:
        pass

    adopt = link = forget = unload = _holds_nothing

    def close(self) -> None:
        self._closed = True


class ScriptedEngine(Engine):
    """Each request gets the next reply: text, a `call`, `Reasoning`, a `Notice`, an error to raise, or a list."""

    def __init__(
        self, *replies: Part | Sequence[Part], max_context: int = 32768, seconds_per_token: float = 0.0
    ) -> None:
        super().__init__(script := _Script(replies, max_context, seconds_per_token))
        self.requests = script.requests
