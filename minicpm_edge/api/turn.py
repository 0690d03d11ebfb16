"""One turn of a chat, with the tools that it runs. At every moment, the history is one that can be sent."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from minicpm_edge.api.request_options import RequestOptions
from minicpm_edge.api.seam import Session
from minicpm_edge.events import Reply, ToolCall
from minicpm_edge.options import suggest
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.text.call_order import CheckedHistory
from minicpm_edge.text.messages import Message, from_reply
from minicpm_edge.text.prompts import Prompt


@dataclass
class ChatState:
    messages: list[Message]
    checked: CheckedHistory = field(default_factory=CheckedHistory)
    owner: Owner = field(default_factory=Owner)
    channel: Channel | None = None  # of its latest request
    # The last reply with the calls that it made before it was cancelled, should the caller answer them after all.
    withheld: Message | None = None


class Turn:
    def __init__(self, session: Session, state: ChatState, asked: RequestOptions, tool_steps: int) -> None:
        self._session, self._state, self._asked, self._steps_left = session, state, asked, tool_steps
        self._channel: Channel | None = None
        self._before: list[Message] = []
        self._runs_tools, self._declared = bool(tool_steps), set[str]()
        self._done: list[tuple[ToolCall, Message]] = []

    def ask(self, messages: list[Message]) -> Channel:
        entries = self._state.checked.entries(messages)
        request = self._session.check(Prompt(entries), self._asked.options, self._state.owner)
        self._asked.prefix, self._declared = request.prefix, set(request.tools)
        self._before, self._done = messages[: -1 if entries[-1].continued else None], []
        self._channel = self._state.channel = Channel(self._record)
        return self._session.submit(request, self._channel)

    def _record(self, reply: Reply) -> None:
        """Calls that this turn is to run join the history one by one, each with its result."""
        whole = from_reply(reply, reply.tool_calls, self._asked.prefix)
        pending = reply.finish_reason != "cancelled" and not (
            self._runs_tools and (self._are_ours(reply) or reply.finish_reason == "length")
        )
        self._state.withheld = None if pending or not reply.tool_calls else whole
        self._state.messages[:] = [*self._before, whole if pending else from_reply(reply, [], self._asked.prefix)]

    def _are_ours(self, reply: Reply) -> bool:
        """A tool that is declared with no function is the caller's to run."""
        theirs = self._declared - self._asked.functions.keys()
        return reply.finish_reason == "tool_calls" and theirs.isdisjoint(call.name for call in reply.tool_calls)

    def calls(self, reply: Reply) -> Sequence[ToolCall]:
        """Those that are this turn's to run."""
        return reply.tool_calls if self._steps_left and self._are_ours(reply) else ()

    def complete(self, reply: Reply) -> Reply:
        if self._runs_tools and self._are_ours(reply):
            notice = "The model was still calling tools when tool_steps ran out, so it gave no answer. Raise it."
            return replace(reply, notices=[*reply.notices, notice])
        return self._asked.with_parsed(reply)

    def run(self, call: ToolCall) -> Any:
        if call.name not in self._asked.functions:
            way_out = suggest(call.name, sorted(self._declared))
            return f"Error: there is no tool {call.name}, or the call was not well formed. {way_out}"
        try:
            return self._asked.functions[call.name](call.arguments)
        except Exception as error:
            return error

    def keep(self, reply: Reply, call: ToolCall, result: Any) -> None:
        from minicpm_edge.api.tools import result_text

        self._done.append((call, {"role": "tool", "tool_call_id": call.id, "content": result_text(result)}))
        if self._state.channel is self._channel:  # Or else the chat has moved on without it.
            calls, results = zip(*self._done, strict=True)
            self._state.withheld = None
            self._state.messages[:] = [*self._before, from_reply(reply, calls, self._asked.prefix), *results]

    def go_on(self) -> Channel | None:
        if self._state.channel is not self._channel:
            return None
        self._steps_left -= 1
        # A call has been made, and the model must now be free to answer.
        self._asked.options = {k: v for k, v in self._asked.options.items() if k not in ("tool_choice", "prefix")}
        return self.ask(list(self._state.messages))
