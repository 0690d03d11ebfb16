"""Ollama's chat and generate."""

import json
import re
import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from minicpm_edge import Event, Reasoning, Reply, Text, ToolCall
from minicpm_edge.server.dialects.base import Ask, Dialect, field, timings
from minicpm_edge.server.fields import Body
from minicpm_edge.server.refusal import RefusalError
from minicpm_edge.server.service import Service

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"(\d{{1,20}}(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
_LONGEST_SECONDS = 1e9


def keep_alive(given: Any) -> float | None:
    """Seconds, or a duration of Go's. A negative one is for ever."""
    if isinstance(given, str) and re.fullmatch(r"-?\d{1,20}", given):
        given = int(given)
    elif isinstance(given, str) and re.fullmatch(rf"[+-]?(?:{_PART}){{1,9}}", given):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, given))
        given = -seconds if given.startswith("-") else seconds
    if isinstance(given, bool) or not isinstance(given, int | float | None):
        raise RefusalError("keep_alive must be seconds, or a duration such as 5m or 1h30m.", param="keep_alive")
    return given if given is None else given if 0 <= given < _LONGEST_SECONDS else -1


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Ollama(Dialect):
    media_type, only_our_model = "application/x-ndjson", True

    def __init__(self, body: Body, service: Service) -> None:
        self._began, self._calls = time.monotonic(), 0
        # It streams, and thinks, unless it is told not to.
        super().__init__(body | {"stream": field(body, "stream", bool, True)}, service)
        self.keep_alive_seconds = keep_alive(body.get("keep_alive"))

    def thinks(self) -> bool:
        return bool(self.asked.get("think", self.service.defaults.get("think", self.service.engine.info.can_think)))

    @abstractmethod
    def said(self, text: str = "", thinking: str = "", calls: list[Body] | None = None) -> Body: ...

    def envelope(self, said: Body, done: bool = False) -> Body:
        return {"model": self.model, "created_at": moment(time.time()), **said, "done": done}

    def _line(self, said: Body) -> str:
        return json.dumps(self.envelope(said)) + "\n"

    def opening(self) -> Iterator[str]:
        return iter(())

    def keep_alive(self) -> Iterator[str]:
        """A blank line would break several clients."""
        yield self._line(self.said())

    def event(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            yield self._line(self.said(event.text))
        elif isinstance(event, Reasoning):
            yield self._line(self.said(thinking=event.text))
        elif isinstance(event, ToolCall):
            yield self._line(self.said(calls=[_call(self._calls, event)]))
            self._calls += 1

    def _last(self, said: Body, reply: Reply) -> Body:
        stats = reply.stats
        seconds = {
            "total": time.monotonic() - self._began,
            "load": stats.queued_seconds,
            "prompt_eval": stats.prefill_seconds,
            # Clients divide the count by it, and the first token was written in the prompt's time.
            "eval": stats.completion_tokens / stats.tokens_per_second
            if stats.tokens_per_second
            else stats.prefill_seconds,
        }
        return (
            self.envelope(said, done=True)
            | {"done_reason": "length" if reply.finish_reason == "length" else "stop"}
            | {"prompt_eval_count": stats.prompt_tokens, "eval_count": stats.completion_tokens}
            | {f"{name}_duration": int(taken * 1e9) for name, taken in seconds.items()}
            | timings([reply])
        )

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        yield json.dumps(self._last(self.said(), replies[0])) + "\n"

    def failure(self, refusal: RefusalError) -> Iterator[str]:
        yield json.dumps(refusal.body(self.path)) + "\n"

    def whole(self, replies: list[Reply]) -> Body:
        (reply,) = replies
        calls = [_call(index, call) for index, call in enumerate(reply.tool_calls)]
        return self._last(self.said(reply.text, reply.reasoning, calls), reply)


def _call(index: int, call: ToolCall) -> Body:
    return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}


class OllamaChat(Ollama):
    path, lacking = "/api/chat", frozenset({"prompt", "echo", "n", "logprobs", "continues"})

    def translate(self) -> list[Ask]:
        """With no messages, it only loads or unloads."""
        messages = [m | {"role": field(m, "role", str, "").lower()} for m in self.asked.get("messages", ())]
        if not messages:
            return []
        continues = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        if continues:
            messages[-1]["prefix"] = True
        think = self.asked.get("think", False) if continues else self.thinks()
        return [Ask(self.with_system(messages), self.options(think=think))]

    def said(self, text: str = "", thinking: str = "", calls: list[Body] | None = None) -> Body:
        more = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text} | more}


class OllamaGenerate(Ollama):
    path, lacking = "/api/generate", frozenset({"messages", "echo", "n", "logprobs", "continues", "tools"})

    def __init__(self, body: Body, service: Service) -> None:
        self._raw = field(body, "raw", bool, False)
        super().__init__(body | {"raw": None}, service)

    def translate(self) -> list[Ask]:
        if not (prompt := field(self.asked, "prompt", str, "")):
            return []
        if not self._raw:
            return [Ask(self.with_system([{"role": "user", "content": prompt}]), self.options(think=self.thinks()))]
        if "system" in self.asked:
            raise RefusalError("raw has no template, and system needs one. Leave out one or the other.", param="raw")
        return [Ask(prompt, self.options(raw=True, think=self.asked.get("think", False)))]

    def said(self, text: str = "", thinking: str = "", calls: list[Body] | None = None) -> Body:
        return {"response": text} | ({"thinking": thinking} if thinking else {})
