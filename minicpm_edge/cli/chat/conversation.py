"""The state of the terminal chat, and one turn of it."""

import sys
from pathlib import Path
from typing import Any

from minicpm_edge import Chat, InputError, Reply
from minicpm_edge.cli.attachments import compose
from minicpm_edge.cli.chat.background import BackgroundLoad
from minicpm_edge.cli.chat.history import History
from minicpm_edge.cli.console import say
from minicpm_edge.cli.render.playback import play, summary
from minicpm_edge.cli.render.views import open_view

Message = dict[str, Any]
_SYSTEM_ROLES = ("system", "developer")


def _modified(path: Path | None) -> int | None:
    return path.stat().st_mtime_ns if path and path.exists() else None


class Conversation:
    def __init__(self, load: BackgroundLoad, options: dict[str, Any], history: History | None) -> None:
        self.load, self.options, self._history = load, options, history
        self.attachments: list[str] = []
        self.replies: list[Reply] = []
        self._messages: list[Message] = []  # until there is an engine to make a chat
        self._chat: Chat | None = None
        self._path: Path | None = None
        self._saved_at: int | None = None

    @property
    def chat(self) -> Chat:
        if self._chat is None:
            self._chat = self.load.engine.chat(messages=self._messages)
        return self._chat

    @property
    def messages(self) -> list[Message]:
        return self._chat.messages if self._chat else self._messages

    @property
    def system_messages(self) -> list[Message]:
        return [message for message in self.messages[:1] if message["role"] in _SYSTEM_ROLES]

    def set_system(self, text: str) -> None:
        self.messages[: len(self.system_messages)] = [{"role": "system", "content": text}] if text else []

    def start(self, messages: list[Message], path: Path | None = None) -> None:
        """Turn to another chat. The one before stays in the history, under its own id."""
        self.messages[:] = messages
        self._path, self._saved_at, self.attachments = path, _modified(path), []

    def save(self) -> None:
        if self._history and (self._path or len(self.messages) > len(self.system_messages)):
            # Another terminal may have gone on with the same chat, and its turns must not be written over.
            if self._path is None or _modified(self._path) != self._saved_at:
                self._path = self._history.new_path()
            try:
                self.chat.save(self._path)
                self._saved_at = _modified(self._path)
            except InputError as error:
                say(f"The chat was not saved to the history; /save can put it elsewhere. {error}", "yellow")

    def ask(self, text: str) -> None:
        # Attachments that did not fit must not block every later message.
        attachments, self.attachments = self.attachments, []
        self._answer([{"role": "user", "content": compose(*attachments, text)}])

    def retry(self) -> None:
        if not any(message["role"] == "user" for message in self.messages):
            raise InputError("There is nothing to retry: the chat has no turns yet.")
        before = list(self.messages)
        question = self.chat.undo()[:1]
        try:
            self._answer(question)
        except BaseException:
            self.messages[:] = before
            raise

    def _answer(self, said: list[Message]) -> None:
        try:
            reply = play(self.chat.stream(said, **self.options), open_view())
        except OSError:
            self.save()  # The terminal has gone, and what was written is still worth keeping.
            raise
        self.replies.append(reply)
        self.save()
        say(summary(reply, self.load.engine.info.max_context), dim=True)
        print(file=sys.stdout, flush=True)
