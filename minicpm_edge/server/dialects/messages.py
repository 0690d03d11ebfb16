"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Any

from minicpm_edge import Event, Prefill, Reasoning, Reply, Stats, Text, ToolCall
from minicpm_edge.server.dialects.base import EngineRequest, field, frame, new_id, timings
from minicpm_edge.server.dialects.blocks import BlockDialect, TextKind
from minicpm_edge.server.fields import Body
from minicpm_edge.server.refusal import RefusalError

_BLOCK: dict[TextKind, str] = {Text: "text", Reasoning: "thinking"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Clients expect a signature on thinking, and send it back. Nothing here checks it.
_SIGNATURE = "unsigned"


def _frame(kind: str, **fields: Any) -> str:
    return frame({"type": kind, **fields}, kind)


def _usage(stats: Stats) -> Body:
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.completion_tokens,
        "reasoning_tokens": stats.reasoning_tokens,
    }


def _ending(reply: Reply) -> Body:
    if reply.stop_string and reply.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": _STOP_REASONS[reply.finish_reason], "stop_sequence": None}


class Messages(BlockDialect):
    path, lacking = "/v1/messages", frozenset({"prompt", "echo", "n", "logprobs"})

    def translate(self) -> list[EngineRequest]:
        messages, think = self.required("messages"), self.asked.get("think")
        self._id, self._known = new_id("msg_"), Stats()
        offered, choice = self.asked.get("tools", []), field(self.asked, "tool_choice", dict, Body())
        if messages[-1].get("role") == "assistant":
            messages[-1], think = messages[-1] | {"prefix": True}, bool(think)
        self.one_call |= field(choice, "disable_parallel_tool_use", bool, False)
        # A tool with a type of its own is hosted, or is one whose schema only Anthropic's models know.
        tools = [tool for tool in offered if tool.get("type") in (None, "custom")]
        named = {"name": choice.get("name")} if any(tool.get("name") == choice.get("name") for tool in tools) else None
        kind = field(choice, "type", str, "auto")
        if kind not in _CHOICES and not (kind == "tool" and any(t.get("name") == choice.get("name") for t in offered)):
            raise RefusalError("tool_choice must be auto, any, none, or one of the tools.", param="tool_choice")
        options = self.options(think=think, tools=tools, tool_choice=_CHOICES.get(kind, named) if tools else None)
        return [EngineRequest(self.with_system(messages), options)]

    def _message(self, stats: Stats) -> Body:
        own = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return own | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(stats)}

    def opening(self) -> Iterator[str]:
        yield _frame("message_start", message=self._message(self._known))

    def keep_alive(self) -> Iterator[str]:
        yield _frame("ping")

    def _start(self, block: Body) -> str:
        self.blocks.append(block)
        return _frame("content_block_start", index=len(self.blocks) - 1, content_block=block)

    def _delta(self, kind: str, **fields: Any) -> str:
        return _frame("content_block_delta", index=len(self.blocks) - 1, delta={"type": f"{kind}_delta", **fields})

    def _stop(self, **fields: Any) -> str:
        self.blocks[-1] |= fields
        return _frame("content_block_stop", index=len(self.blocks) - 1)

    def event(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Prefill):
            self._known = Stats(prompt_tokens=event.total, cached_tokens=event.done)
        yield from super().event(index, event)

    def run_opened(self, kind: TextKind) -> Iterator[str]:
        yield self._start({"type": _BLOCK[kind], _BLOCK[kind]: ""} | ({"signature": ""} if kind is Reasoning else {}))

    def run_grew(self, kind: TextKind, text: str) -> str:
        return self._delta(_BLOCK[kind], **{_BLOCK[kind]: text})

    def run_closed(self, kind: TextKind, text: str, complete: bool) -> Iterator[str]:
        if kind is Reasoning:
            yield self._delta("signature", signature=_SIGNATURE)
            yield self._stop(thinking=text, signature=_SIGNATURE)
        else:
            yield self._stop(text=text)

    def call_opened(self, call_id: str, name: str) -> str:
        return self._start({"type": "tool_use", "id": call_id, "name": name, "input": {}})

    def call_grew(self, arguments: str) -> str:
        return self._delta("input_json", partial_json=arguments)

    def call_closed(self, arguments: str, call: ToolCall | None) -> Iterator[str]:
        yield self._stop(input=call.arguments if call else {})

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        yield from self.close_run()
        yield _frame("message_delta", delta=_ending(replies[0]), usage=_usage(replies[0].stats), **timings(replies))
        yield _frame("message_stop")

    def failure(self, refusal: RefusalError) -> Iterator[str]:
        yield frame(refusal.body(self.path), "error")

    def whole(self, replies: list[Reply]) -> Body:
        return self._message(replies[0].stats) | {"content": self.blocks} | _ending(replies[0]) | timings(replies)
