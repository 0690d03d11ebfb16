"""Files as part of a message."""

import glob
import os
import re
from collections.abc import Iterable, Sequence

from minicpm_edge.files.text import NAME_THE_ENCODING, decode, read_bytes
from minicpm_edge.text.values import valid_text

_ATTACHMENT = re.compile(r"([^\n]+:\n(`{3,})\n.*?\n\2)(?:\n\n|\Z)", re.DOTALL)


def expand(patterns: Iterable[str]) -> list[str]:
    """The files that these paths or globs name, each once. One that names none stays, to be reported when read."""
    paths = []
    for word in map(os.path.expanduser, patterns):
        matched = [] if os.path.exists(word) else sorted(filter(os.path.isfile, glob.glob(word, recursive=True)))
        paths += matched or [word]
    return list(dict.fromkeys(paths))


def names_for(paths: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Paths from the current folder if it holds them all, or else from the nearest that does."""
    whole, here = list(map(os.path.abspath, paths)), os.getcwd()
    base = os.path.commonpath([os.path.dirname(path) for path in whole] or [here])
    base = here if os.path.commonpath([base, here]) == here else base
    return [path if (name := os.path.relpath(path, base)) in taken else name for path in whole]


def attachment(path: str, name: str, encoding: str | None) -> str:
    text = decode(read_bytes(path), path, encoding, NAME_THE_ENCODING).lstrip("\n").rstrip()
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{valid_text(name)}:\n{fence}\n{text}\n{fence}"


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
