"""The rows of a CSV, a workbook or JSON Lines, each with the text of the columns that are asked for."""

import os
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from minicpm_edge.documents.file import File
from minicpm_edge.documents.limits import check_cells, parsing
from minicpm_edge.errors import InputError
from minicpm_edge.files.records import MAX_DATA_BYTES, holds_json, json_records
from minicpm_edge.files.tables import Row, Table, as_text, below_header, column_key, csv_rows
from minicpm_edge.files.text import NAME_THE_ENCODING, decode, read_bytes
from minicpm_edge.options import ENCODING, Name, check_options, check_text
from minicpm_edge.text.values import map_strings, valid_text

NumberedRows = Sequence[tuple[int, list[Any]]]


def _no_column(name: str, column: str, header: Sequence[str]) -> InputError:
    if not (names := [" ".join(cell.split())[:40] for cell in header if cell.strip()]):
        return InputError(f"{name} has no rows. Check that it was saved whole.")
    listed = ", ".join(map(repr, names[:30]))
    return InputError(f"{name} has no column named {column!r}. Choose from {listed}, or add a header row.")


def _of_workbook(data: bytes, name: str, column: str) -> tuple[list[str], NumberedRows]:
    """Reads the visible sheet that has the column.

    If several have it, that is an error, so that none is skipped silently. Hidden rows and columns are kept, since the
    table may be written out again.
    """
    from minicpm_edge.documents.readers.xlsx import Workbook

    found, others = dict[str, tuple[list[str], NumberedRows]](), list[str]()
    with parsing(name):
        for title, hidden, lines in Workbook(File(data, name), leave_out_hidden=False).sheets():
            if not hidden:
                header, rows = below_header(lines, [column])
                found |= {title: (header, list(rows))} if rows else {}
                others += header
    if len(found) > 1:
        raise InputError(f"The sheets {', '.join(found)} of {name} each have {column!r}. Hide all but one, and save.")
    if not found:
        raise _no_column(name, column, others)
    return next(iter(found.values()))


def _of_json(text: str, name: str) -> tuple[list[str], NumberedRows]:
    records = map_strings(json_records(Path(name), text), valid_text)
    if odd := next((where for where, record in records if not isinstance(record, dict)), None):
        raise InputError(f"{odd} of {name} is not a JSON object, so it has no columns. Put one object on each line.")
    header = list(dict.fromkeys(key for _, record in records for key in record))
    check_cells(len(records) * len(header), name)
    return header, [(int(where.split()[1]), list(map(record.get, header))) for where, record in records]


def _place(header: Sequence[str], column: str, name: str) -> int:
    alike = [at for at, own in enumerate(header) if column_key(own) == column_key(column)]
    if not (places := [at for at in alike if header[at] == column] or alike):
        raise _no_column(name, column, header)
    if places[1:]:
        raise InputError(f"{name} has {len(places)} columns named {column!r}. Rename all but one.")
    return places[0]


def _text_of(cells: Sequence[Any], header: Sequence[str], places: Sequence[int]) -> str:
    """Where there are several cells, each follows its column's name."""
    texts = {at: re.sub("\r\n?", "\n", as_text(cells[at]).strip()) for at in places}
    return "\n".join(f"{header[at].strip()}: {text}" if len(texts) > 1 else text for at, text in texts.items() if text)


def table_of(data: bytes, name: str, columns: Sequence[str], encoding: str | None) -> Table:
    from minicpm_edge.documents.formats import format_of

    if not (columns and all(column_key(check_text(column, "The column")) for column in columns)):
        raise InputError("The column's name is empty. Give the one in the table's header.")
    if (kind := format_of(data, name)) and kind.reader == "xlsx":
        header, rows = _of_workbook(data, name, columns[0])
    elif kind:
        raise InputError(f"{name} cannot be read as a table. Save it as CSV or XLSX.")
    elif holds_json(Path(name), text := decode(data, name, encoding, NAME_THE_ENCODING, newline="")):
        header, rows = _of_json(re.sub("\r\n?", "\n", text), name)
    else:
        header, lines = csv_rows(text, name, columns[:1])
        rows = list(lines or ())
    places = [_place(header, column, name) for column in columns]
    width = max(len(cells) for _, cells in [(0, header), *rows])
    check_cells(len(rows) * width, name)
    # Spreadsheets save columns that were only formatted.
    while all(cells[width - 1 : width] in ([], [""]) for _, cells in chain([(0, header)], rows)):
        width -= 1
    for _, cells in chain([(0, header)], rows):
        cells[width:] = [""] * (width - len(cells))
    return Table(header, [Row(number, cells, _text_of(cells, header, places)) for number, cells in rows])


def read_table(path: Name, *, column: str | Sequence[str], encoding: str | None = None) -> Table:
    """The column's name ignores case. Empty rows are passed over, and a row whose cell is empty has no text."""
    check_options({"encoding": encoding}, ENCODING)
    columns = column if isinstance(column, list | tuple) else [check_text(column, "The column")]
    return table_of(read_bytes(path, MAX_DATA_BYTES), os.fspath(path), columns, encoding)
