"""A conversation: its messages, its turns, and the tools that it may run."""

import copy
import inspect
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from minicpm_edge.api.stream import Resolve, Stream, acollect, collect
from minicpm_edge.errors import InputError
from minicpm_edge.events import Reply, ToolCall
from minicpm_edge.options import Options, whole
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.text.messages import Message, for_template, from_reply
from minicpm_edge.text.saved import save_messages

if TYPE_CHECKING:
    from minicpm_edge.runtime.session import Session

Said = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def _copied(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    for_template(messages)
    return [copy.deepcopy(dict(message)) for message in messages]


def _run_tool(function: Callable[..., Any], call: ToolCall, resolve: Resolve) -> Message:
    try:
        result = function(**copy.deepcopy(call.arguments))
        if inspect.isawaitable(result):
            result = resolve(result)
        content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except Exception as error:
        content = f"{type(error).__name__}: {error}"
    return {"role": "tool", "tool_call_id": call.id, "content": content.encode(errors="replace").decode()}


class Chat:
    """Make one with `Engine.chat` or `Engine.load_chat`. It takes one turn at a time."""

    def __init__(
        self, session: "Session", *, system: str | None = None, messages: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self._session = session
        self._messages = _copied([] if messages is None else messages)
        if system is not None:
            replaces = bool(self._messages) and self._messages[0]["role"] in ("system", "developer")
            self._messages[:replaces] = _copied([{"role": "system", "content": system}] if system else [])
        self._lock = threading.RLock()
        self._turn: Channel | None = None
        self._owner = object()  # not `self`, which a warm cache would then keep alive

    @property
    def messages(self) -> list[Message]:
        """The history, which may be edited between turns. A turn is added when it ends or is cancelled."""
        if self._turn and self._turn.cancelled:
            self._turn.wait()
        return self._messages

    @messages.setter
    def messages(self, messages: Sequence[Mapping[str, Any]]) -> None:
        with self._lock:
            self._idle_messages()[:] = _copied(messages)

    def stream(self, message: Said, *, tool_steps: int = 0, **options: Unpack[Options]) -> Stream:
        """Say something: a user's text, or messages such as tool results.

        With `tool_steps`, the chat runs the functions in `tools` and asks again, at most that many times.
        """
        said: Any = [{"role": "user", "content": message}] if isinstance(message, str) else message
        said = _copied([said] if isinstance(said, Mapping) else said)
        if not said:
            raise InputError("There is no message to send. Give a string, or a list of messages.")
        with self._lock:
            return self._start(self._idle_messages() + said, tool_steps, options)

    def send(self, message: Said, *, tool_steps: int = 0, **options: Unpack[Options]) -> Reply:
        return collect(self.stream(message, tool_steps=tool_steps, **options))

    async def asend(self, message: Said, *, tool_steps: int = 0, **options: Unpack[Options]) -> Reply:
        if self._turn and self._turn.cancelled:
            await self._turn.await_finish()
        return await acollect(self.stream(message, tool_steps=tool_steps, **options))

    def retry(self, *, tool_steps: int = 0, **options: Unpack[Options]) -> Reply:
        """Answer the last user message again. The old answer stays if this fails."""
        with self._lock:
            stream = self._start(self._messages[: self._last_question("retry") + 1], tool_steps, options)
        return collect(stream)

    def undo(self) -> list[Message]:
        """Remove the last user message and all that followed it, and return them."""
        with self._lock:
            start = self._last_question("undo")
            removed, self._messages[start:] = self._messages[start:], []
            return removed

    def save(self, path: str | os.PathLike[str]) -> None:
        save_messages(path, list(self.messages), self._session.info.model)

    def _idle_messages(self) -> list[Message]:
        messages = self.messages
        if self._turn and not self._turn.finished:
            raise InputError("This chat is still writing a reply. Wait for it or cancel it, or use another chat.")
        return messages

    def _last_question(self, action: str) -> int:
        questions = [i for i, message in enumerate(for_template(self._idle_messages())) if message["role"] == "user"]
        if not questions:
            raise InputError(f"There is nothing to {action}: the chat has no turns yet.")
        return questions[-1]

    def _ask(self, messages: list[Message], options: Options) -> Channel:
        def record(reply: Reply) -> None:
            self._messages[:] = [*messages, from_reply(reply)]

        self._turn = self._session.submit(messages, options, Channel(record), self._owner)
        return self._turn

    def _start(self, messages: list[Message], tool_steps: int, options: Options) -> Stream:
        steps_left = whole(0).check("tool_steps", tool_steps)
        if not steps_left:
            return Stream(self._ask(messages, options))
        checked, schemas = self._session.prompter.check_options(options)
        tools = zip(schemas, checked.get("tools") or (), strict=True)
        functions = {name: tool for name, tool in tools if callable(tool)}
        if not functions:
            raise InputError("tool_steps needs Python functions to run. Pass them in tools, or leave it out.")

        turn = self._ask(messages, options)

        def follow_up(reply: Reply, resolve: Resolve, cancelled: Callable[[], bool]) -> Channel | None:
            nonlocal steps_left, turn
            if not steps_left or any(call.name not in functions for call in reply.tool_calls):
                return None
            steps_left -= 1
            results = [_run_tool(functions[c.name], c, resolve) for c in reply.tool_calls if not cancelled()]
            with self._lock:
                if self._turn is not turn:
                    return None  # The chat has moved on without these results.
                # They are history at once: the functions have run, whatever becomes of the next request.
                self._messages += results
                if cancelled():
                    return None
                turn = self._ask(list(self._messages), options)
                return turn

        return Stream(turn, follow_up)
