"""Text files as people save them, and writes that happen whole or not at all."""

import codecs
import json
import os
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

from minicpm_edge.errors import Error, InputError

MAX_TEXT_BYTES = 4_000_000
MAX_JSON_BYTES = 200_000_000

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def human_size(size: float) -> str:
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} bytes"


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark shows as a zero in every other byte of mostly Latin text.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 4 and min(even, odd) <= len(data) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_stream(stream: BinaryIO, name: str, limit: int = MAX_TEXT_BYTES, error: type[Error] = InputError) -> str:
    """The text of a stream, with plain newlines."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise error(f"{name} is larger than the limit of {human_size(limit)}. Pass a part of it.")
    encoding = _encoding(data)
    binary = error(f"{name} is a binary file, not text. Export it as plain text first.")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise binary
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        raise error(f"{name} is not UTF-8 or UTF-16 text (see byte {cause.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise binary
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES, error: type[Error] = InputError) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            return read_stream(stream, str(path), limit, error)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}. Check the path.") from None


def read_json(path: str | os.PathLike[str], way_out: str, error: type[Error] = InputError) -> Any:
    text = read_text(path, MAX_JSON_BYTES, error)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON ({cause}). {way_out}") from None


def write_atomically(path: str | os.PathLike[str], text: str, mode: int = 0o600) -> None:
    """Replace a file in one step, so that a crash leaves the old one or the new."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file. Choose another path.")
    try:
        handle, partial = tempfile.mkstemp(dir=target.parent, prefix=".", suffix=".partial")
        try:
            with os.fdopen(handle, "w", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(text)
                stream.flush()
                os.fchmod(handle, mode)
                os.fsync(handle)
            os.replace(partial, target)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as cause:
        raise InputError(f"Cannot write {path}: {cause.strerror}. Choose another path.") from None
