"""A data set's records, each with its place in the file."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from minicpm_edge.errors import InputError
from minicpm_edge.files.tables import csv_rows
from minicpm_edge.files.text import parse_json, read_text

T = TypeVar("T")
MAX_DATA_BYTES = 100_000_000
Records = list[tuple[str, Any]]


def _lines(text: str) -> Records:
    return [(f"Line {number}", line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def holds_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or "".join(text[:200].split()).startswith(
        ('{"', '[{"')
    )


def json_records(path: Path, text: str) -> Records:
    """Of an array, or of JSON Lines."""
    with suppress(ValueError, RecursionError):
        whole = json.loads(text)
        return [
            (f"Item {number}", item) for number, item in enumerate(whole if isinstance(whole, list) else [whole], 1)
        ]
    return [
        (where, parse_json(line, f"{where} of {path}", "Put one object on each line.")) for where, line in _lines(text)
    ]


def _csv_records(path: Path, text: str, columns: tuple[str, ...]) -> Records:
    header, rows = csv_rows(text, str(path), columns)
    if not rows:
        raise InputError(f"{path} has no column named {' or '.join(columns)}. Add a header row with that name.")
    return [(f"Row {number}", dict(zip(header, cells, strict=False))) for number, cells in rows]


def read_records(path: Path, columns: tuple[str, ...]) -> Records:
    """Rows of a CSV that has one of these columns, JSON values, or else lines."""
    text = read_text(path, MAX_DATA_BYTES)
    if path.suffix.lower() in (".csv", ".tsv"):
        return _csv_records(path, text, columns)
    return json_records(path, text) if holds_json(path, text) else _lines(text)


def each_read(path: Path, records: Records, read: Callable[[Any], T], kind: str) -> list[T]:
    """An error says which record is not of this kind."""
    found = []
    for where, record in records:
        try:
            found.append(read(record))
        except InputError as error:
            raise InputError(f"{where} of {path} is not {kind}. {error}") from None
    return found
