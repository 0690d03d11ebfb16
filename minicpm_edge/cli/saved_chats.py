"""What `chat` and `run` both do with saved chats: list, delete and resume them."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from minicpm_edge import InputError
from minicpm_edge.cli.console import printable, say
from minicpm_edge.cli.flags import Decorated
from minicpm_edge.cli.history import KINDS, History, Kind, modified
from minicpm_edge.text.prompt.attachments import split_message
from minicpm_edge.text.prompt.call_order import for_template
from minicpm_edge.text.prompt.saved import read_chat


def complete_id(context: click.Context, flag: click.Parameter, typed: str) -> list[str]:
    return [path.stem for path in History().newest_first(*KINDS) if path.stem.startswith(typed)]


def list_and_delete_flags(command: Decorated) -> Decorated:
    listing = click.option("--list", "listing", is_flag=True, help="List saved chats. Add words to search them.")
    deleting = click.option(
        "--delete", metavar="ID", shell_complete=complete_id, help="Delete a saved chat or run. ID may be all."
    )
    return listing(deleting(command))


def delete_saved(history: History, chat_id: str) -> None:
    if chat_id == "all":
        history.delete_all()
        say("Deleted every chat and run, what was typed, and the prompt cache.")
    else:
        history.delete(to_delete := history.find(chat_id))
        say(f"Deleted {to_delete.stem}.")


def list_saved(history: History, kind: Kind, words: tuple[str, ...]) -> None:
    for line in filter(None, (describe(saved, words) for saved in history.newest_first(kind))):
        click.echo(printable(line))
    if kind == "chats" and history.newest_first("runs"):
        say("Runs are kept too. `minicpm-edge run --list` shows them.", dim=True)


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
    questions = [message for message in messages if message["role"] == "user"]
    title = (
        " ".join((split_message(questions[0])[1] or questions[0]["content"])[:200].split())[:40] if questions else ""
    )
    return f"{path.stem}  {when}  {len(questions):3} turn{' ' if len(questions) == 1 else 's'}  {title}"
