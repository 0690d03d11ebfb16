"""A conversation: its messages and its turns."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from minicpm_edge.api.asked import Asked
from minicpm_edge.api.stream import Stream, acollect, collect
from minicpm_edge.api.turn import ChatState, Turn
from minicpm_edge.errors import Error, InputError
from minicpm_edge.events import Reply
from minicpm_edge.options import SYSTEM_ROLES, Options, check_text, is_whole, whole
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.text.history import NOT_RUN, arrange, unanswered
from minicpm_edge.text.messages import Message, entries_of
from minicpm_edge.text.saved import SavedChat, read_chat, save_chat

if TYPE_CHECKING:
    from minicpm_edge.runtime.session import Session

T = TypeVar("T")
Said = str | Mapping[str, Any] | Sequence[Any]


def _copied(messages: Sequence[Any]) -> list[Message]:
    return [entry.given for entry in entries_of(messages)]


def _as_messages(said: Any) -> list[Message]:
    if isinstance(said, str):
        return [{"role": "user", "content": check_text(said, "The message")}]
    return _copied(said if isinstance(said, list | tuple) else [said])


class Chat:
    """Make one with `Engine.chat` or `Engine.load_chat`. It takes one turn at a time."""

    def __init__(self, session: "Session", *, system: str | None = None, messages: Sequence[Any] | None = None) -> None:
        self._session = session
        history = _copied([] if messages is None else messages)
        if system is not None:
            replaces = bool(history) and history[0].get("role") in SYSTEM_ROLES
            history[:replaces] = _copied([{"role": "system", "content": system}] if system else [])
        self._state = ChatState(history)
        self._lock = threading.RLock()
        self._warming: Channel | None = None
        self.metadata: dict[str, Any] = {}

    @classmethod
    def opened(cls, session: "Session", path: str | os.PathLike[str]) -> "Chat":
        messages, extras = read_chat(path)
        chat = cls(session, messages=messages)
        if isinstance(extras.get("metadata"), dict):
            chat.metadata = extras["metadata"]
        if is_whole(extras.get("left_out")) and extras.get("max_context") == session.info.max_context:
            chat._state.owner.window.left_out = max(0, extras["left_out"])
        session.prompter.transcripts.adopt(chat._arranged(), extras.get("spellings"))
        chat._note_file(path)
        return chat

    @property
    def messages(self) -> list[Message]:
        """The history, which may be edited between turns. A turn is added when it ends or is cancelled."""
        if self._state.channel and self._state.channel.cancelled:
            self._state.channel.wait()
        return self._state.messages

    @messages.setter
    def messages(self, messages: Sequence[Any]) -> None:
        with self._lock:
            self._idle_messages()[:] = _copied(messages)

    def stream(self, message: Said, *, tool_steps: int = 0, **options: Unpack[Options]) -> Stream:
        """Say something: a user's text, or messages such as tool results.

        With `tool_steps`, the chat runs the functions in `tools` and asks again, at most that many times.
        """
        return self._uninterrupted(lambda: self._say(message, tool_steps, options))

    def send(self, message: Said, *, tool_steps: int = 0, **options: Unpack[Options]) -> Reply:
        return self._uninterrupted(lambda: collect(self._say(message, tool_steps, options)))

    async def asend(self, message: Said, *, tool_steps: int = 0, **options: Unpack[Options]) -> Reply:
        if self._state.channel and self._state.channel.cancelled:
            await self._state.channel.await_finish()
        return await acollect(self.stream(message, tool_steps=tool_steps, **options))

    def retry(self, *, tool_steps: int = 0, **options: Unpack[Options]) -> Reply:
        """Answer the last user message again. The old answer stays if this fails."""

        def again() -> Stream:
            with self._lock:
                return self._start(self._state.messages[: self._last_question("retry") + 1], tool_steps, options)

        return self._uninterrupted(lambda: collect(again()))

    def warm(self, message: Said = "", **options: Unpack[Options]) -> Stream:
        """Read the chat so far, and the start of the next message, while nothing else needs the model."""
        with self._lock:
            entries = self._state.checked.entries(self._idle_messages() + _as_messages(message))
            question = self._session.prompter.check_history(entries, Asked(options).options, self._state.owner)
            self._stop_warming()
            self._warming = self._session.submit(question.only_read(), Channel())
            return Stream(self._warming, outlives_us=True)

    def undo(self) -> list[Message]:
        """Remove the last user message and all that followed it, and return them."""
        with self._lock:
            start, messages = self._last_question("undo"), self._state.messages
            removed, messages[start:], self._state.withheld = messages[start:], [], None
            return removed

    def save(self, path: str | os.PathLike[str]) -> None:
        messages, info, left_out = list(self.messages), self._session.info, self._state.owner.window.left_out
        extras = {
            "metadata": self.metadata,
            "spellings": self._session.prompter.transcripts.unusual_spellings(self._arranged()),
            "left_out": left_out,
            "max_context": left_out and info.max_context,
        }
        save_chat(path, SavedChat(messages, {"model": info.model} | {k: v for k, v in extras.items() if v}))
        self._note_file(path)

    def _note_file(self, path: str | os.PathLike[str]) -> None:
        owner, whole = self._state.owner, os.path.realpath(os.path.expanduser(path))
        if self._session.cache_folder and whole not in owner.files:
            owner.files.append(whole)
            self._session.cache_folder.link(owner.name, whole)

    def _arranged(self) -> list[Message]:
        return arrange(self._state.checked.entries(self._state.messages))

    def _uninterrupted(self, work: Callable[[], T]) -> T:
        """An interrupt may land where no stream exists yet to cancel the turn."""
        before = self._state.channel
        try:
            return work()
        except Error:
            raise
        except BaseException:
            if self._state.channel and self._state.channel is not before:
                self._state.channel.cancel()
            raise

    def _idle_messages(self) -> list[Message]:
        messages = self.messages
        if self._state.channel and not self._state.channel.finished:
            raise InputError("This chat is still writing a reply. Wait for it or cancel it, or use another chat.")
        return messages

    def _last_question(self, action: str) -> int:
        questions = [
            i for i, entry in enumerate(self._state.checked.entries(self._idle_messages())) if entry.is_question
        ]
        if not questions:
            raise InputError(f"There is nothing to {action}: the chat has no turns yet.")
        return questions[-1]

    def _say(self, message: Said, tool_steps: int, options: Options) -> Stream:
        said = _as_messages(message)
        if not said:
            raise InputError("There is no message to send. Give a string, or a list of messages.")
        with self._lock:
            history, withheld = list(self._idle_messages()), self._state.withheld
            if entries_of(said[:1])[0].is_question:
                open_calls = unanswered(self._state.checked.entries(history))
                history += [{"role": "tool", "tool_call_id": call, "content": NOT_RUN} for call in open_calls]
            elif withheld and history and history[-1].items() <= withheld.items():
                history[-1] = withheld
            return self._start(history + said, tool_steps, options)

    def _start(self, messages: list[Message], tool_steps: int, options: Options) -> Stream:
        asked, steps = Asked(options), whole(0).check("tool_steps", tool_steps)
        if steps and not asked.functions:
            raise InputError("tool_steps needs Python functions to run. Pass them in tools, or leave it out.")
        self._stop_warming()
        turn = Turn(self._session, self._state, asked, steps)
        return Stream(turn.ask(messages), asked.with_parsed, turn)

    def _stop_warming(self) -> None:
        if self._warming:
            self._warming.cancel()
