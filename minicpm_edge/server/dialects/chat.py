"""OpenAI's chat completions, with SGLang's extras."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from minicpm_edge import Done, Event, Reasoning, Reply, Text, TokenLogprob, ToolCall, ToolCallDelta
from minicpm_edge.server.dialects.base import (
    Dialect,
    EngineRequest,
    answer_logprobs,
    field,
    frame,
    new_id,
    objects,
    odds,
    timings,
)
from minicpm_edge.server.fields import Body
from minicpm_edge.server.refusal import RefusalError


def _call(call: ToolCall) -> Body:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _logprobs(entries: list[TokenLogprob]) -> Body:
    return {"content": list(map(odds, entries))}


def allowed(tools: list[Body], choice: Any) -> tuple[list[Body], Any]:
    """Applies OpenAI's `allowed_tools`. We drop hosted tools, so choosing one of those leaves the model free."""
    if not isinstance(choice, dict) or choice.get("type") == "function":
        return tools, choice
    narrowing = field(choice, "allowed_tools", dict, choice)
    names = [field(tool, "function", dict, tool).get("name") for tool in objects(narrowing, "tools")]
    kept = [tool for tool in tools if field(tool, "function", dict, tool).get("name") in names]
    return (kept, narrowing.get("mode")) if choice.get("type") == "allowed_tools" else (tools, None)


class Choices(Dialect):
    """What chat and plain completions share: choices by index, in chunks of one id."""

    id_prefix, kind, chunk_kind = "", "", ""

    def begin(self) -> None:
        self._id = new_id(self.id_prefix)

    def envelope(self, kind: str, choices: list[Body]) -> Body:
        return {"id": self._id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def chunk(self, index: int, **fields: Any) -> str:
        return frame(
            self.envelope(self.chunk_kind, [{"index": index, "logprobs": None, "finish_reason": None} | fields])
        )

    def last_chunk(self, index: int, reply: Reply, **fields: Any) -> str:
        choice = {"index": index, "logprobs": None, "finish_reason": reply.finish_reason} | fields
        return frame(self.envelope(self.chunk_kind, [choice]) | timings([reply]))

    def usage(self, replies: list[Reply]) -> Body:
        """A prompt counts once, however many choices it has."""
        prompts = [reply.stats for reply in replies[:: self.asked.get("n", 1)]]
        read, written = sum(s.prompt_tokens for s in prompts), sum(reply.stats.completion_tokens for reply in replies)
        cached = {"cached_tokens": sum(stats.cached_tokens for stats in prompts)}
        reasoning = {"reasoning_tokens": sum(reply.stats.reasoning_tokens for reply in replies)}
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        details = {"prompt_tokens_details": cached, "completion_tokens_details": reasoning}
        return {"usage": counts | reasoning | details} | timings(replies)

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        if self.asked.get("with_usage"):
            yield frame(self.envelope(self.chunk_kind, []) | self.usage(replies))
        yield frame("[DONE]")

    def failure(self, refusal: RefusalError) -> Iterator[str]:
        yield frame(refusal.body(self.path))
        yield frame("[DONE]")


class ChatCompletions(Choices):
    path, lacking = "/v1/chat/completions", frozenset({"prompt", "echo"})
    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def translate(self) -> list[EngineRequest]:
        messages = self.required("messages")
        self.begin()
        self._calls = defaultdict[int, list[str]](list)  # each choice's ids
        if "continues" in self.asked:
            if messages[-1].get("role") != "assistant":
                raise RefusalError("continue_final_message needs a last message from the assistant.", param="messages")
            messages[-1] = messages[-1] | {"prefix": True}
        functions = [tool for tool in self.asked.get("tools", ()) if tool.get("type", "function") == "function"]
        tools, choice = allowed(functions, self.asked.get("tool_choice"))
        think = self.asked.get("think", False if messages[-1].get("prefix") else None)
        return self.several([self.with_system(messages)], self.options(think=think, tools=tools, tool_choice=choice))

    def opening(self) -> Iterator[str]:
        return (self.chunk(index, delta={"role": "assistant", "content": ""}) for index in range(len(self.asks)))

    def keep_alive(self) -> Iterator[str]:
        yield self.chunk(0, delta={})

    def event(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text | Reasoning):
            yield self.chunk(index, delta={"content" if isinstance(event, Text) else "reasoning_content": event.text})
        elif isinstance(event, ToolCallDelta):
            call: Body = {"function": {"arguments": event.arguments}}
            if event.id not in (ids := self._calls[index])[-1:]:
                ids.append(event.id)
                call = {"id": event.id, "type": "function", "function": {"name": event.name} | call["function"]}
            yield self.chunk(index, delta={"tool_calls": [{"index": len(ids) - 1} | call]})
        elif isinstance(event, TokenLogprob):
            yield self.chunk(index, delta={}, logprobs=_logprobs([event]))
        elif isinstance(event, Done):
            yield self.last_chunk(index, event.reply, delta={})

    def whole(self, replies: list[Reply]) -> Body:
        choices = []
        for index, reply in enumerate(replies):
            message: Body = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
            message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            message |= {"tool_calls": list(map(_call, reply.tool_calls))} if reply.tool_calls else {}
            logprobs = None if reply.logprobs is None else _logprobs(answer_logprobs(reply))
            choices.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}
            )
        return self.envelope(self.kind, choices) | self.usage(replies)
