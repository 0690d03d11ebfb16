"""Ollama's chat and generate."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime

from minicpm_edge import Event, Reasoning, Reply, Text, TokenLogprob, ToolCall
from minicpm_edge.server.dialects.base import Dialect, EngineRequest, answer_logprobs, field, odds, timings
from minicpm_edge.server.dialects.ollama_fields import (
    RETIRED,
    as_context,
    from_context,
    keep_alive,
    message_of,
    options_of,
)
from minicpm_edge.server.fields import Body
from minicpm_edge.server.refusal import RefusalError
from minicpm_edge.server.state import ServerState
from minicpm_edge.system_prompt import replace_system


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Ollama(Dialect):
    media_type, only_our_model = "application/x-ndjson", True

    def __init__(self, body: Body, state: ServerState, client: str = "") -> None:
        self._began, self._calls, options = time.monotonic(), 0, options_of(body)
        retired = [name for name in RETIRED if options.pop(name, None) is not None]
        # It streams, and thinks, unless it is told not to.
        super().__init__(body | {"stream": field(body, "stream", bool, True), "options": options}, state, client)
        self.keep_alive_seconds, self.unknown = keep_alive(body.get("keep_alive")), self.unknown + retired

    def ask(self, messages: list[Body], think: bool) -> list[EngineRequest]:
        """Old turns that do not fit are left out, unless the request says otherwise."""
        said = [m for m in self.with_system(messages) if (m.get("role"), m.get("content")) != ("system", "")]
        return [EngineRequest(said or messages, self.options(think=think, truncate=self.asked.get("truncate", True)))]

    def thinks(self) -> bool:
        return bool(self.asked.get("think", self.state.defaults.get("think", self.state.engine.info.can_think)))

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
        elif isinstance(event, TokenLogprob):
            yield self._line(self.said() | {"logprobs": [odds(event)]})
        elif isinstance(event, ToolCall):
            yield self._line(self.said(calls=[_call(self._calls, event)]))
            self._calls += 1

    def last(self, said: Body, reply: Reply) -> Body:
        stats = reply.stats
        seconds = {
            "total": time.monotonic() - self._began,
            "load": stats.queued_seconds,
            "prompt_eval": stats.prefill_seconds,
            # Clients divide the token count by this duration, but the first token was written during the prompt's time.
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
        yield json.dumps(self.last(self.said(), replies[0])) + "\n"

    def failure(self, refusal: RefusalError) -> Iterator[str]:
        yield json.dumps(refusal.body(self.path)) + "\n"

    def whole(self, replies: list[Reply]) -> Body:
        (reply,) = replies
        calls = [_call(index, call) for index, call in enumerate(reply.tool_calls)]
        logprobs = {} if reply.logprobs is None else {"logprobs": list(map(odds, answer_logprobs(reply)))}
        return self.last(self.said(reply.text, reply.reasoning, calls) | logprobs, reply)


def _call(index: int, call: ToolCall) -> Body:
    return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}


class OllamaChat(Ollama):
    path, lacking = "/api/chat", frozenset({"prompt", "echo", "n", "continues"})

    def translate(self) -> list[EngineRequest]:
        """With no messages, it only loads or unloads."""
        messages = list(map(message_of, self.asked.get("messages", ())))
        if not messages:
            return []
        continues = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        if continues:
            messages[-1]["prefix"] = True
        think = self.asked.get("think", False) if continues else self.thinks()
        return self.ask(messages, think)

    def said(self, text: str = "", thinking: str = "", calls: list[Body] | None = None) -> Body:
        more = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text} | more}


class OllamaGenerate(Ollama):
    path, lacking = "/api/generate", frozenset({"messages", "echo", "n", "continues", "tools"})

    def __init__(self, body: Body, state: ServerState, client: str = "") -> None:
        self._raw, self._context = field(body, "raw", bool, False), field(body, "context", list[int], [])
        super().__init__(body | {"raw": None, "context": None}, state, client)

    def translate(self) -> list[EngineRequest]:
        if not (prompt := field(self.asked, "prompt", str, "")):
            return []
        if not self._raw:
            history = [*from_context(self.state.engine, self._context), {"role": "user", "content": prompt}]
            system = self.asked.pop("system", None)
            self._history = replace_system(history, system) if system else history
            return self.ask(self._history, self.thinks())
        if name := "system" if "system" in self.asked else "context" if self._context else None:
            raise RefusalError(f"raw has no template, and {name} needs one. Leave out one or the other.", param="raw")
        return [EngineRequest(prompt, self.options(raw=True, think=self.asked.get("think", False), truncate=False))]

    def last(self, said: Body, reply: Reply) -> Body:
        if self._raw:
            return super().last(said, reply)
        answer = {"role": "assistant", "content": reply.text, "thinking": reply.reasoning}
        return super().last(said, reply) | {"context": as_context(self.state.engine, [*self._history, answer])}

    def said(self, text: str = "", thinking: str = "", calls: list[Body] | None = None) -> Body:
        return {"response": text} | ({"thinking": thinking} if thinking else {})
