"""A message's files, each fenced under its name as `Document` writes it, and then what was typed."""

import re

_ATTACHMENT = re.compile(r"([^\n]+:\n(`{3,})\n.*?\n\2)(?:\n\n|\Z)", re.DOTALL)


def name_of(attached: str) -> str:
    return attached.partition(":\n")[0]


def compose(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def decompose(message: str) -> tuple[list[str], str]:
    """A message's attachments, and what was typed."""
    attached, at = [], 0
    while found := _ATTACHMENT.match(message, at):
        attached.append(found[1])
        at = found.end()
    return attached, message[at:]
