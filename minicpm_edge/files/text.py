"""Text as people save it and pipe it."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from minicpm_edge.errors import Error, InputError
from minicpm_edge.files.sizes import human_size

MAX_TEXT_BYTES = 4_000_000
MAX_JSON_BYTES = 200_000_000
NAME_THE_ENCODING = "If it is text, name its encoding with `encoding`, or save it as UTF-8."
# chardet's wrong guesses mostly have a lower confidence than this, and a sentence in an old encoding has a higher one.
_LEAST_CONFIDENCE = 0.05
# In a stream, bytes that do not decode become a character that no line of text holds.
codecs.register_error("minicpm-edge-nul", lambda error: ("\0", error.end))


def _encoding_of(data: bytes) -> str | None:
    with suppress(UnicodeError):
        if "\0" not in data.decode():  # UTF-16 without a byte-order mark, or a binary file, may be valid UTF-8 too.
            return "utf-8"
    import chardet  # It is slow to import. It follows a byte-order mark if there is one.

    found = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, compat_names=False)
    return found["encoding"] if found["confidence"] >= _LEAST_CONFIDENCE else None


def decode(
    data: bytes,
    name: str,
    encoding: str | None = None,
    way_out: str = "Save it as UTF-8 text.",
    newline: str | None = None,
) -> str:
    """A whole file's text. Its line ends become plain newlines, unless `newline` is empty."""
    try:
        if found := encoding or _encoding_of(data):
            return io.TextIOWrapper(io.BytesIO(data), found, newline=newline).read().removeprefix("\ufeff")
    except UnicodeError as cause:
        if encoding:
            raise InputError(f"{name} is not valid {encoding} ({cause}). {way_out}") from None
    raise InputError(f"{name} is binary, or text whose encoding cannot be told. {way_out}")


def _too_large(name: str, limit: int) -> InputError:
    return InputError(f"{name} is larger than the limit of {human_size(limit)}. Pass a part of it.")


def check_size(size: int, name: str, limit: int) -> None:
    if size > limit:
        raise _too_large(name, limit)


def read_all(stream: IO[bytes], name: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    check_size(len(data := stream.read(limit + 1)), name, limit)
    return data


def read_lines(stream: io.BufferedReader, name: str, encoding: str | None = None) -> Iterator[str | InputError]:
    """Yields each line as soon as it is complete.

    A line that is too long, or does not decode, is yielded as an error.
    """
    if encoding is None:
        encoding = "utf-16" if stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    with io.TextIOWrapper(stream, encoding, "minicpm-edge-nul") as text:
        while line := text.readline(MAX_TEXT_BYTES + 1):
            if len(line.removesuffix("\n")) > MAX_TEXT_BYTES:
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_TEXT_BYTES)
                yield _too_large(f"A line of {name}", MAX_TEXT_BYTES)
            elif "\0" in line:
                yield InputError(f"A line of {name} is not valid {encoding}. {NAME_THE_ENCODING}")
            else:
                yield line.removesuffix("\n").removeprefix("\ufeff")


def reason_of(cause: Exception) -> str:
    return getattr(cause, "strerror", None) or str(cause)


def read_bytes(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            return read_all(stream, str(path), limit)
    except (OSError, ValueError, TypeError) as cause:
        raise InputError(f"Cannot read {path}: {reason_of(cause)}. Check the path.") from None


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    return decode(read_bytes(path, limit), str(path))


def parse_json(text: str, name: object, way_out: str, error: type[Error] = InputError) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is not valid JSON ({cause}). {way_out}") from None


def read_json(path: str | os.PathLike[str], way_out: str) -> Any:
    return parse_json(read_text(path, MAX_JSON_BYTES), path, way_out)
