"""Past chats, and the latest runs, in the user's data folder and readable by them alone."""

import os
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import click
import platformdirs

from minicpm_edge import Chat, InputError
from minicpm_edge.cli.attachments import decompose
from minicpm_edge.cli.console import say
from minicpm_edge.cli.settings import APP
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder, default_folder
from minicpm_edge.text.history import for_template
from minicpm_edge.text.saved import read_chat

Kind = Literal["chats", "runs"]
_RUNS_KEPT = 20


def modified(path: Path | None) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns if path else 0
    return 0


class History:
    def __init__(self) -> None:
        self.home = Path(os.environ.get("MINICPM_EDGE_HOME") or platformdirs.user_data_path(APP))
        self.typed = self.home / "typed.txt"

    def create(self, kind: Kind) -> None:
        try:
            for folder in (self.home, self.home / kind):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as cause:
            raise InputError(
                f"Chats cannot be saved in {self.home}: {cause.strerror}. Set MINICPM_EDGE_HOME, or pass --no-history."
            ) from None

    def new_path(self, kind: Kind) -> Path:
        return self.home / kind / f"{secrets.token_hex(4)}.json"

    def newest_first(self, *kinds: Kind) -> list[Path]:
        return sorted(
            (path for kind in kinds for path in (self.home / kind).glob("[!.]*.json")), key=modified, reverse=True
        )

    def find(self, chat_id: str) -> Path:
        """The start of an id is enough."""
        for kind in ("chats", "runs"):
            if found := [path for path in self.newest_first(kind) if chat_id and path.stem.startswith(chat_id)]:
                break
        if len(found) != 1:
            how_many = "More than one chat has" if found else "No chat has"
            raise InputError(f"{how_many} the id {chat_id!r}. See `minicpm-edge --list`.")
        return found[0]

    def to_resume(self, kind: Kind, last: bool, chat_id: str | None) -> Path | None:
        if chat_id is not None:
            return self.find(chat_id)
        if last and not self.newest_first(kind):
            raise InputError(f"There is no {kind[:-1]} to continue yet. Start one without --continue.")
        return self.newest_first(kind)[0] if last else None

    def save(self, chat: Chat, kind: Kind, path: Path | None, saved_at: int) -> Path | None:
        """Where it went. A full disk must not cost the answer, so a failure is only a warning."""
        # Another terminal may have gone on with the same chat, and its turns must not be written over.
        path = path if path and modified(path) == saved_at else self.new_path(kind)
        try:
            self.create(kind)
            chat.save(path)
        except InputError as error:
            say(
                f"The chat was not saved to the history{'; /save can put it elsewhere' * (kind == 'chats')}. {error}",
                "yellow",
            )
            return None
        for old in self.newest_first("runs")[_RUNS_KEPT:] if kind == "runs" else ():
            old.unlink(missing_ok=True)
        return path

    def delete(self, path: Path) -> None:
        CacheFolder(default_folder()).forget_chat(path)
        path.unlink()


def complete_id(context: click.Context, flag: click.Parameter, typed: str) -> list[str]:
    return [path.stem for path in History().newest_first("chats") if path.stem.startswith(typed)]


def remembered(path: Path | None) -> dict[str, Any]:
    """The settings that a saved chat was using. An older one names only its model, which may have moved since."""
    extras = read_chat(path).extras if path else {}
    metadata, model = extras.get("metadata"), extras.get("model")
    if isinstance(metadata, dict) and isinstance(metadata.get("settings"), dict):
        return dict(metadata["settings"])
    findable = isinstance(model, str) and (os.path.isdir(model) or (model.count("/") == 1 and model[0].isalnum()))
    return {"model": model} if findable else {}


def describe(path: Path, words: tuple[str, ...] = ()) -> str | None:
    """None unless the chat holds all of the words."""
    when = datetime.fromtimestamp(modified(path) / 1e9).strftime("%Y-%m-%d %H:%M")
    try:
        messages = for_template(read_chat(path).messages)
    except InputError:
        return None if words else f"{path.stem}  {when}  (cannot be read)"
    text = "\n".join(message["content"] for message in messages).casefold() if words else ""
    if not all(word.casefold() in text for word in words):
        return None
    questions = [message["content"] for message in messages if message["role"] == "user"]
    title = " ".join((decompose(questions[0])[1] or questions[0])[:200].split())[:40] if questions else ""
    return f"{path.stem}  {when}  {len(questions):3} turn{' ' if len(questions) == 1 else 's'}  {title}"
