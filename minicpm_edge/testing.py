"""An engine that speaks a script, for an app's own tests. It has no weights, and does not import MLX."""

import re
import reprlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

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
from minicpm_edge.text.prompt.call_order import arrange
from minicpm_edge.text.prompt.declarations import tool_schemas
from minicpm_edge.text.prompt.inputs import Prompt, Size
from minicpm_edge.text.prompt.messages import Message
from minicpm_edge.text.reply.splitter import new_call
from minicpm_edge.text.values import STRICT_JSON

__all__ = ["Request", "ScriptedEngine", "call"]


@runtime_checkable
class _PydanticModel(Protocol):
    def model_dump_json(self, *, by_alias: bool, round_trip: bool) -> str: ...


Part = str | Mapping[str, Any] | _PydanticModel | Reasoning | ToolCall | Notice | Exception
_PlainPart = str | Reasoning | ToolCall | Notice | Exception
_ScriptedEvent = Text | Reasoning | ToolCall | Notice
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


def _plain(part: Any) -> _PlainPart:
    """A dict or a pydantic instance becomes the JSON that a model would write for it."""
    if isinstance(part, _PlainPart):
        return part
    if isinstance(part, _PydanticModel) and not isinstance(part, type):
        return part.model_dump_json(by_alias=True, round_trip=True)
    if isinstance(part, Mapping):
        import pydantic_core

        with suppress(pydantic_core.PydanticSerializationError):
            return pydantic_core.to_json(dict(part), by_alias=True).decode()
    raise InputError(
        f"A script cannot hold {reprlib.repr(part)}. Give text, a dict of JSON values, a pydantic instance, a call, "
        "Reasoning, a Notice or an exception."
    )


def _broken_constraint(answer: str, options: Mapping[str, Any]) -> str | None:
    """Why a real model could not have given this answer, if it could not."""
    if "choices" in options and answer not in options["choices"]:
        return f"it is not one of the choices {reprlib.repr(list(options['choices']))}"
    if "schema" not in options:
        return None
    import jsonschema
    import referencing

    try:
        value = STRICT_JSON.decode(answer)
    except ValueError:
        return "the request has a schema, and it is not JSON"
    # With an empty registry, a `$ref` is never fetched from the network.
    kind = jsonschema.validators.validator_for(options["schema"], jsonschema.Draft202012Validator)
    errors = kind(options["schema"], registry=referencing.Registry()).iter_errors(value)
    error = jsonschema.exceptions.best_match(errors)
    return f"it does not fit the schema at {error.json_path}: {error.message}" if error else None


class _ScriptedSession:
    """A session that needs no model. A token is a short word, or any other character."""

    def __init__(self, replies: Sequence[Part | Sequence[Part]], max_context: int, seconds_per_token: float) -> None:
        self._replies = deque(
            [*map(_plain, reply if isinstance(reply, list | tuple) else [reply])] for reply in replies
        )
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

    def _too_long(self, size: Size) -> ContextError:
        message = f"The prompt has {size}, and the context holds {self.info.max_context:,}. Shorten it."
        return ContextError(message, prompt_tokens=size.tokens, max_context=self.info.max_context)

    def _length(self, request: Request) -> int:
        texts = [*(message["content"] for message in request.messages), *map(repr, request.options.get("tools", ()))]
        return sum(len(_TOKEN.findall(text)) for text in texts)

    def submit(self, request: Request, channel: Channel, writes: bool = True) -> Channel:
        parts: Sequence[Any] = ()
        if (length := self._length(request)) >= self.info.max_context:
            parts = [self._too_long(Size(length, "tokens"))]
        elif writes:
            with self._lock:
                self.requests.append(request)
                ended = Error(f"The script has no reply for request {len(self.requests)}. Add one.")
                parts = self._replies.popleft() if self._replies else [ended]
                number = len(self.requests)
            if not any(isinstance(part, ToolCall | Exception) for part in parts):
                answer = request.prefix + "".join(part for part in parts if isinstance(part, str))
                if why := _broken_constraint(answer, request.options):
                    parts = [
                        InputError(
                            f"The script's reply {number}, {reprlib.repr(answer)}, cannot be given: {why}. Correct it."
                        )
                    ]
        channel.handed_over = True
        threading.Thread(target=self._speak, args=(request, parts, length, channel), daemon=True).start()
        return channel

    def _pieces(self, parts: Sequence[_PlainPart]) -> Iterator[_ScriptedEvent]:
        for part in parts:
            if isinstance(part, Exception):
                raise part
            if isinstance(part, str):
                yield from map(Text, _TOKEN.findall(part))
            elif isinstance(part, Reasoning):
                yield from map(Reasoning, _TOKEN.findall(part.text))
            else:
                yield part

    def _speak(self, request: Request, parts: Sequence[_PlainPart], length: int, channel: Channel) -> None:
        said: list[_ScriptedEvent] = []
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

    def reply_ids(self, messages: list[Message]) -> dict[str, list[Any]]:
        return {}

    def memory(self) -> Memory:
        return Memory(0, 0)

    def _holds_nothing(self, *arguments: Any, **named: Any) -> None:
        pass

    restore_reply_ids = link = forget = unload = _holds_nothing

    def close(self) -> None:
        self._closed = True


class ScriptedEngine(Engine):
    """Each request gets the next reply.

    A reply is text, a dict or a pydantic instance, a `call`, `Reasoning`, a `Notice`, an error to raise, or a
    list of these.
    """

    def __init__(
        self, *replies: Part | Sequence[Part], max_context: int = 32768, seconds_per_token: float = 0.0
    ) -> None:
        super().__init__(script := _ScriptedSession(replies, max_context, seconds_per_token))
        self.requests = script.requests
