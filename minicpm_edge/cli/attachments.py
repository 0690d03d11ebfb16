"""Files as part of a message."""

import os
import re

from minicpm_edge.files import read_text
from minicpm_edge.text.values import valid_text

_ATTACHMENT = re.compile(r"([^\n]+:\n(`{3,})\n.*?\n\2)(?:\n\n|\Z)", re.DOTALL)


def attachment(path: str) -> str:
    text = read_text(path).lstrip("\n").rstrip()
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{valid_text(os.path.basename(path))}:\n{fence}\n{text}\n{fence}"


def name_of(attached: str) -> str:
    return attached.partition(":\n")[0]


def compose(*parts: str) -> str:
    """The material first and the question last, where the model heeds it best."""
    return "\n\n".join(part for part in parts if part.strip())


def decompose(message: str) -> tuple[list[str], str]:
    """A message's attachments, and what was typed."""
    attached, at = [], 0
    while found := _ATTACHMENT.match(message, at):
        attached.append(found[1])
        at = found.end()
    return attached, message[at:]
