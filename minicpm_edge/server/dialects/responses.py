"""OpenAI's Responses, with no state kept."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from minicpm_edge import Reasoning, Reply, Text, ToolCall
from minicpm_edge.server.dialects.base import EngineRequest, field, frame, new_id, objects, timings
from minicpm_edge.server.dialects.blocks import BlockDialect, TextKind
from minicpm_edge.server.dialects.chat import allowed
from minicpm_edge.server.fields import Body
from minicpm_edge.server.refusal import RefusalError

_ECHOED = {"instructions": None, "max_output_tokens": None, "temperature": None, "top_p": None, "metadata": None}
_PART: dict[TextKind, str] = {Text: "output_text", Reasoning: "reasoning_text"}


def _part(kind: TextKind, text: str) -> Body:
    return {"type": _PART[kind], "text": text} | ({"annotations": [], "logprobs": []} if kind is Text else {})


class Responses(BlockDialect):
    path, lacking = "/v1/responses", frozenset({"prompt", "echo", "n", "logprobs", "continues"})

    def translate(self) -> list[EngineRequest]:
        self._id, self._numbers = new_id("resp_"), count()
        tools, choice = allowed(self._flattened(), self.asked.get("tool_choice"))
        given = self.required("input")
        items: list[Body] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        shown = {place: name for name, place in self._true_names.items()}
        for item in items:
            if item.get("type") == "function_call":
                name = field(item, "name", str, "")
                item["name"] = shown.get((field(item, "namespace", str, ""), name), name)
        return [EngineRequest(self.with_system(items), self.options(tools=tools, tool_choice=choice))]

    def _flattened(self) -> list[Body]:
        """The functions, taken out of their groups.

        Hosted tools are dropped without an error, because agents offer them on every turn.
        """
        found: list[tuple[str, Body]] = []
        for tool in self.asked.get("tools", ()):
            group = field(tool, "name", str, "") if tool.get("type") == "namespace" else ""
            found += [
                (group, inner)
                for inner in (objects(tool, "tools") if group else [tool])
                if inner.get("type") == "function"
            ]
        uses = Counter(field(tool, "name", str, "") for _, tool in found)
        names = [
            f"{group}__{tool['name']}" if group and tool.get("name") and uses[tool["name"]] > 1 else tool.get("name")
            for group, tool in found
        ]
        self._true_names = {name: (group, tool.get("name")) for name, (group, tool) in zip(names, found, strict=True)}
        return [tool | {"name": name} for name, (_, tool) in zip(names, found, strict=True)]

    def _frame(self, kind: str, **fields: Any) -> str:
        return frame({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, f"response.{kind}")

    def _response(self, status: str, **fields: Any) -> Body:
        echoed = {name: self.body.get(name) for name in _ECHOED} | {"parallel_tool_calls": not self.one_call}
        echoed |= {"tools": self.body.get("tools") or [], "tool_choice": self.body.get("tool_choice") or "auto"}
        echoed |= {"truncation": "auto" if self.asked.get("truncate") else "disabled"}
        own = {"id": self._id, "object": "response", "created_at": self.created, "model": self.model, "status": status}
        return (
            own
            | echoed
            | {"output": [], "error": None, "incomplete_details": None, "usage": None, "store": False}
            | fields
        )

    def opening(self) -> Iterator[str]:
        yield self._frame("created", response=self._response("in_progress"))
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[str]:
        yield self._frame("in_progress", response=self._response("in_progress"))

    def _place(self) -> Body:
        return {"item_id": self.blocks[-1]["id"], "output_index": len(self.blocks) - 1}

    def _add(self, item: Body) -> str:
        self.blocks.append(item | {"status": "in_progress"})
        return self._frame("output_item.added", output_index=len(self.blocks) - 1, item=self.blocks[-1])

    def _finish(self, status: str, **fields: Any) -> str:
        self.blocks[-1] |= {"status": status, **fields}
        return self._frame("output_item.done", output_index=len(self.blocks) - 1, item=self.blocks[-1])

    def run_opened(self, kind: TextKind) -> Iterator[str]:
        if kind is Reasoning:
            yield self._add({"id": new_id("rs_"), "summary": [], "type": "reasoning", "content": []})
        else:
            yield self._add({"id": new_id("msg_"), "role": "assistant", "type": "message", "content": []})
            yield self._frame("content_part.added", **self._place(), content_index=0, part=_part(kind, ""))

    def run_grew(self, kind: TextKind, text: str) -> str:
        return self._frame(f"{_PART[kind]}.delta", **self._place(), content_index=0, delta=text, logprobs=[])

    def run_closed(self, kind: TextKind, text: str, complete: bool) -> Iterator[str]:
        yield self._frame(f"{_PART[kind]}.done", **self._place(), content_index=0, text=text, logprobs=[])
        if kind is Text:
            yield self._frame("content_part.done", **self._place(), content_index=0, part=_part(kind, text))
        yield self._finish("completed" if complete else "incomplete", content=[_part(kind, text)])

    def call_opened(self, call_id: str, name: str) -> str:
        group, own = self._true_names.get(name, ("", name))
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call_id, "name": own, "arguments": ""}
        return self._add(item | ({"namespace": group} if group else {}))

    def call_grew(self, arguments: str) -> str:
        return self._frame("function_call_arguments.delta", **self._place(), delta=arguments)

    def call_closed(self, arguments: str, call: ToolCall | None) -> Iterator[str]:
        name = self.blocks[-1]["name"]
        yield self._frame("function_call_arguments.done", **self._place(), name=name, arguments=arguments)
        yield self._finish("completed" if call else "incomplete", arguments=arguments)

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        complete = replies[0].finish_reason != "length"
        yield from self.close_run(complete)
        yield self._frame("completed" if complete else "incomplete", response=self.whole(replies))

    def failure(self, refusal: RefusalError) -> Iterator[str]:
        yield from self.close_run(complete=False)
        error = {"code": refusal.code or "server_error", "message": str(refusal)}
        yield self._frame("failed", response=self._response("failed", output=self.blocks, error=error))

    def whole(self, replies: list[Reply]) -> Body:
        (reply,), stats = replies, replies[0].stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        }
        written = {"output": self.blocks, "usage": usage} | timings(replies)
        if reply.finish_reason == "length":
            return self._response("incomplete", **written, incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", **written)
