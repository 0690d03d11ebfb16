"""A user's message with files. Its `content` is the files and then the typed text. `attachments` lists the files."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_SEPARATOR = "\n\n"
# What `str(Document)` writes.
_FENCED = re.compile(r"(([^\n]+):\n(`{3,})\n.*?\n\3)(?:\n\n|\Z)", re.DOTALL)


class Attachment(NamedTuple):
    name: str
    text: str  # as the model reads it: under its name, and fenced


def compose(*parts: str | Attachment) -> str:
    texts = (part if isinstance(part, str) else part.text for part in parts)
    return _SEPARATOR.join(text for text in texts if text.strip())


def user_message(attachments: Sequence[Attachment], typed: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "user", "content": compose(*attachments, typed)}
    # An empty list says that what looks like a file was typed.
    if attachments or _FENCED.match(typed):
        message["attachments"] = [{"name": name, "characters": len(text)} for name, text in attachments]
    return message


def split_message(message: Mapping[str, Any]) -> tuple[list[Attachment], str]:
    """A user message's attachments, and what was typed."""
    return _as_listed(message["content"], message.get("attachments")) or _as_fenced(message["content"])


def _as_listed(content: str, listed: Any) -> tuple[list[Attachment], str] | None:
    """None if there is no list, or if it does not describe this content: the message may have been edited."""
    if not isinstance(listed, list):
        return None
    attachments, start = [], 0
    for entry in listed:
        match entry:
            case {"name": str(name), "characters": int(size)} if size > 0 and content.startswith(name, start):
                attachments.append(Attachment(name, text := content[start : start + size]))
                if len(text) < size or not text.endswith("```"):
                    return None
                start += size + len(_SEPARATOR)
            case _:
                return None
    return attachments, content[start:]


def _as_fenced(content: str) -> tuple[list[Attachment], str]:
    """An app sends its documents as a part of a string, so there the fences are all that marks them."""
    attachments, start = [], 0
    while found := _FENCED.match(content, start):
        attachments.append(Attachment(found[2], found[1]))
        start = found.end()
    return attachments, content[start:]
