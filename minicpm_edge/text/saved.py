"""The file format of a saved chat."""

import json
import os
from typing import Any

from minicpm_edge.errors import InputError
from minicpm_edge.files import read_json, write_atomically
from minicpm_edge.text.messages import Message, for_template

FORMAT, VERSION = "minicpm-edge-chat", 1


def save_messages(path: str | os.PathLike[str], messages: list[Message], model: str) -> None:
    for_template(messages)  # What could not be opened again must not replace what can.
    try:
        saved = {"format": FORMAT, "version": VERSION, "model": model, "messages": messages}
        text = json.dumps(saved, ensure_ascii=False, indent=1)
    except (TypeError, ValueError) as cause:
        raise InputError(f"Cannot save {path}: {cause}. Keep only JSON values in the messages.") from None
    write_atomically(path, text + "\n")


def load_messages(path: str | os.PathLike[str]) -> list[Message]:
    """Ours, or another tool's list of messages, bare or under the key `messages`."""
    saved: Any = read_json(path, "Pass a saved chat, or a list of messages.")
    if isinstance(saved, dict):
        if saved.get("format") == FORMAT and saved.get("version") != VERSION:
            raise InputError(f"{path} is a chat of format version {saved.get('version')!r}. Upgrade minicpm-edge.")
        saved = saved.get("messages")
    if not isinstance(saved, list):
        raise InputError(f"{path} holds no list of messages. Pass a saved chat, or a list of messages.")
    try:
        for_template(saved)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    return saved
