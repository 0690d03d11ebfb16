"""The files of a folder that its owner would expect to be read."""

import codecs
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from minicpm_edge.documents.formats import SUFFIXES, suffix_of
from minicpm_edge.errors import InputError
from minicpm_edge.files.text import read_bytes, reason_of

MAX_FILES = 10_000
HIDDEN, IGNORED, LINK, BINARY = "hidden", "in .gitignore", "a link", "binary"
Rules = list[tuple[Path, GitIgnoreSpec]]
_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def _is_pattern(line: str) -> bool:
    """git ignores a pattern that it cannot parse."""
    with suppress(ValueError):
        return GitIgnoreSpec.from_lines([line]) is not None
    return False


def _rules_in(folder: Path) -> Rules:
    if not (file := folder / ".gitignore").is_file():
        return []
    data = read_bytes(file)
    lines = data.decode("utf-16" if data.startswith(_MARKS) else "utf-8-sig", "replace").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _inherited(folder: Path) -> Rules:
    """The ignore rules of the enclosing repository.

    They do not apply if they name the very folder that was asked for.
    """
    root = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    rules = [rule for above in reversed(folder.parents) if above.is_relative_to(root) for rule in _rules_in(above)]
    return [] if _is_ignored(folder, rules) else rules


def _is_ignored(path: Path, rules: Rules) -> bool:
    """The nearest file with a rule for it decides."""
    slash = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(f"{path.relative_to(base)}{slash}").include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _why_not(path: Path, rules: Rules) -> str | None:
    if path.name.startswith((".", "~$")):  # Office's mark that a file is open
        return HIDDEN
    if path.is_symlink():  # A link leads either outside the folder, or to a file that is read anyway.
        return LINK
    if _is_ignored(path, rules):
        return IGNORED
    if path.is_dir() or (path.is_file() and suffix_of(path.name) in SUFFIXES):
        return None
    if not path.is_file():
        return BINARY
    with path.open("rb") as file:
        head = file.read(8000)
    return BINARY if b"\0" in head and not head.startswith(_MARKS) else None


def walk(folder: str) -> Iterator[tuple[str, str | None]]:
    """In order of name, each file or folder with the reason to leave it out, and each other file with None."""
    top, count = Path(os.path.realpath(folder)), 0
    waiting = [(top, _inherited(top))]
    while waiting:
        path, rules = waiting.pop()
        try:
            if not (reason := None if path == top else _why_not(path, rules)) and path.is_dir():
                rules = rules + _rules_in(path)
                waiting += [(child, rules) for child in sorted(path.iterdir(), reverse=True)]
                continue
        except OSError as cause:
            reason = f"cannot be read: {reason_of(cause)}"
        if (count := count + 1) > MAX_FILES:
            raise InputError(f"{folder} holds more than the limit of {MAX_FILES:,} files. Name a folder inside it.")
        yield os.path.join(folder, path.relative_to(top)), reason
