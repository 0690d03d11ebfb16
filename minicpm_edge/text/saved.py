"""The file format of a saved chat."""

import json
import os
from typing import Any, NamedTuple

from minicpm_edge.errors import InputError
from minicpm_edge.files import MAX_JSON_BYTES, human_size, read_json, write_atomically
from minicpm_edge.text.messages import Message, entries_of

FORMAT, VERSION = "minicpm-edge-chat", 1


class SavedChat(NamedTuple):
    messages: list[Message]
    extras: dict[str, Any]  # the file's other keys, none of which is needed to go on


def save_chat(path: str | os.PathLike[str], chat: SavedChat) -> None:
    """What could not be opened again must not replace what can."""
    entries = entries_of(chat.messages)
    try:
        saved = {"format": FORMAT, "version": VERSION, **chat.extras, "messages": [entry.given for entry in entries]}
        text = json.dumps(saved, ensure_ascii=False, indent=1) + "\n"
    except (TypeError, ValueError) as cause:
        raise InputError(f"Cannot save {path}: {cause}. Keep only JSON values in the messages.") from None
    if len(text.encode(errors="backslashreplace")) > MAX_JSON_BYTES:
        raise InputError(f"Cannot save {path}: a chat may have {human_size(MAX_JSON_BYTES)} at most. Remove old turns.")
    write_atomically(path, text)


def read_chat(path: str | os.PathLike[str]) -> SavedChat:
    """Ours, or another tool's list of messages, bare or under the key `messages`."""
    saved: Any = read_json(path, "Pass a saved chat, or a list of messages.")
    extras = saved if isinstance(saved, dict) else {}
    messages = extras.pop("messages", saved)
    if extras.get("format") == FORMAT and extras.get("version") != VERSION:
        raise InputError(f"{path} is a chat of format version {extras.get('version')!r}. Upgrade minicpm-edge.")
    if not isinstance(messages, list):
        raise InputError(f"{path} holds no list of messages. Pass a saved chat, or a list of messages.")
    if extras.get("format") != FORMAT and extras.get("system"):  # Anthropic's requests keep it apart.
        messages.insert(0, {"role": "system", "content": extras["system"]})
    try:
        entries_of(messages)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    return SavedChat(messages, extras if extras.get("format") == FORMAT else {})
