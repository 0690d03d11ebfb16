"""Text files as people save them, and writes that happen whole or not at all."""

import codecs
import io
import json
import os
import select
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from minicpm_edge.errors import Error, InputError, ModelError

MAX_TEXT_BYTES = 4_000_000
MAX_JSON_BYTES = 200_000_000
FETCH_AGAIN = "Download or convert the model again."
# A coloured log is so full of these that it would pass for binary.
_TERMINAL_CODES = bytes.maketrans(b"\a\b\x1b", b"   ")


def human_size(size: float) -> str:
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} bytes"


def _detect(data: bytes, name: str) -> str:
    import chardet  # It takes a while to load, and a first reply needs none of it.

    data = data.translate(_TERMINAL_CODES)
    # The two that are left out are plain ASCII to look at, and would rewrite text that only resembles them.
    found = chardet.detect(
        data, max_bytes=len(data) + 1, prefer_superset=True, compat_names=False, exclude_encodings=("utf-7", "hz")
    )
    if not found["encoding"]:
        raise InputError(f"{name} is binary, or text whose encoding cannot be told. Save it as UTF-8 text.")
    return found["encoding"]


def _decoder(data: bytes, name: str) -> io.IncrementalNewlineDecoder:
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(_detect(data, name))("replace"), translate=True)


def _blocks(descriptor: int) -> Iterator[bytes]:
    """As they come, even from a pipe that another program has made non-blocking."""
    while True:
        try:
            if not (block := os.read(descriptor, 1 << 20)):
                return
            yield block
        except BlockingIOError:
            select.select([descriptor], [], [])


def _too_large(name: str, limit: int) -> InputError:
    return InputError(f"{name} is larger than the limit of {human_size(limit)}. Pass a part of it.")


def read_stream(descriptor: int, name: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Its text, with plain newlines."""
    data = bytearray()
    for block in _blocks(descriptor):
        data += block
        if len(data) > limit:
            raise _too_large(name, limit)
    return _decoder(bytes(data), name).decode(data, final=True) if data else ""


def read_lines(descriptor: int, name: str) -> Iterator[str | InputError]:
    """Each as soon as it is whole, or an error in the place of one that is too long."""
    decoder, data, rest, overlong = None, b"", "", False
    for block in chain(_blocks(descriptor), [b""]):
        data += block
        if block and b"\n" not in block and b"\r" not in block and len(data) <= MAX_TEXT_BYTES:
            continue
        # Plain ASCII does not yet show what the encoding is.
        if decoder is None and not (data.isascii() and b"\0" not in data):
            decoder = _decoder(data, name)
        text = (
            decoder.decode(data, final=not block)
            if decoder
            else data.decode().replace("\r\n", "\n").replace("\r", "\n")
        )
        *lines, rest = (rest + text).split("\n")
        for line in lines + [rest] * bool(not block and (rest or overlong)):
            yield _too_large(f"A line of {name}", MAX_TEXT_BYTES) if overlong or len(line) > MAX_TEXT_BYTES else line
            overlong = False
        data, overlong, rest = b"", overlong or len(rest) > MAX_TEXT_BYTES, rest * (len(rest) <= MAX_TEXT_BYTES)


def _reason(cause: Exception) -> str:
    return getattr(cause, "strerror", None) or str(cause)


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            return read_stream(stream.fileno(), str(path), limit)
    except (OSError, ValueError, TypeError) as cause:
        raise InputError(f"Cannot read {path}: {_reason(cause)}. Check the path.") from None


def parse_json(text: str, name: object, way_out: str, error: type[Error] = InputError) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is not valid JSON ({cause}). {way_out}") from None


def read_json(path: str | os.PathLike[str], way_out: str) -> Any:
    return parse_json(read_text(path, MAX_JSON_BYTES), path, way_out)


def read_model_text(path: Path) -> str:
    """Programs write these, in the encodings that JSON allows, so there is nothing to guess."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than the limit of {human_size(MAX_JSON_BYTES)}")
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, ValueError) as cause:
        raise ModelError(f"Cannot read {path}: {_reason(cause)}. {FETCH_AGAIN}") from None


def read_model_json(path: Path) -> dict[str, Any]:
    values = parse_json(read_model_text(path), path, FETCH_AGAIN, ModelError)
    if not isinstance(values, dict):
        raise ModelError(f"{path} does not hold a JSON object. {FETCH_AGAIN}")
    return values


def write_atomically(path: str | os.PathLike[str], text: str, mode: int = 0o600) -> None:
    """Replace a file in one step, so that a crash leaves the old one or the new."""
    try:
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not a regular file. Choose another path.")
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
    except (OSError, ValueError, TypeError) as cause:
        raise InputError(f"Cannot write {path}: {_reason(cause)}. Choose another path.") from None
