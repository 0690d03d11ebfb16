"""Reads a table as people save it, with any separator, a title or empty rows.

Writes one that is safe in a spreadsheet.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import IO, Any

from minicpm_edge.errors import InputError

# Rows with their numbers, as a spreadsheet counts them.
Lines = Iterator[tuple[int, list[str]]]
_ROWS_ABOVE_A_HEADER = 30
_MAX_CELL_CHARACTERS = 100_000_000
_FORMULA = re.compile(r"(?!-\d[\d.,]*([eE][+-]?\d+)?%?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")
# The formulas that can do something: a call, a command, a reference or a sum. A phone number or a dash cannot.
_COULD_RUN = re.compile(
    r"""\s* (?: [=＝] \s* \S
        | [+\-@＋－＠] (?: [\s+\-(]* \$?[A-Z]{1,3}\$?\d+\b
            | .*? (?: [^\W\d]\d{0,3}[ ]?[(（] | \| | !\$?\w | \d[ ]?[+*^][ ]?\d )))""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


@dataclass(frozen=True)
class Row:
    number: int  # as the spreadsheet, or the editor, shows it
    cells: list[Any]  # one for each column
    text: str  # the text of the columns that were asked for


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Row]

    def writer(self, stream: IO[str], *added: str) -> "TableWriter":
        """Starts a CSV with these columns added.

        Call the function that it returns with a row and the new columns' values.
        """
        return TableWriter(stream, self.columns, added)


class TableWriter:
    def __init__(self, stream: IO[str], columns: Sequence[str], added: Sequence[str]) -> None:
        self._write, self._added = csv.writer(stream).writerow, len(added)
        self.guarded = 0  # how many of the table's own cells got a mark in front
        self._write(map(self._own_cell, distinct_names(columns, added)))

    def _own_cell(self, value: Any) -> str:
        could_run = bool(_COULD_RUN.match(text := as_text(value)))
        self.guarded += could_run
        return f"'{text}" if could_run else text

    def __call__(self, row: Row, *values: Any) -> None:
        self._write([*map(self._own_cell, row.cells), *map(as_cell, values), *[""] * (self._added - len(values))])


def distinct_names(columns: Sequence[str], added: Sequence[str]) -> list[str]:
    """The columns, and then the added ones, each with a number if its name is taken."""
    named, taken = list(columns), set(map(column_key, columns))
    for name in added:
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        named.append(next(name for name in names if column_key(name) not in taken))
        taken.add(column_key(named[-1]))
    return named


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_cell(value: Any) -> str:
    """A spreadsheet would run what starts like a formula. A negative number stays a number."""
    return f"'{text}" if _FORMULA.match(text := as_text(value)) else text


def column_key(name: str) -> str:
    return " ".join(name.replace("\u200b", "").lstrip("\ufeff").split()).casefold()


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_among(head: Sequence[tuple[int, list[str]]], wanted: Iterable[str]) -> int | None:
    """The first row that names a wanted column. A title may be the same word, but a title is alone in its row."""
    keys = set(map(column_key, wanted))
    widths = [_filled(cells) for _, cells in head]
    # If the row above is just as full, this one is data that happens to hold the word.
    data = {
        at for at in range(1, len(head)) if head[at - 1][0] + 1 == head[at][0] and widths[at - 1] >= max(3, widths[at])
    }
    naming = [at for at, (_, cells) in enumerate(head) if keys.intersection(map(column_key, cells)) and at not in data]
    return next((at for at in naming if widths[at] > 1), naming[0] if naming else None)


def _head_of(lines: Lines) -> list[tuple[int, list[str]]]:
    return list(islice((line for line in lines if _filled(line[1])), _ROWS_ABOVE_A_HEADER))


def below_header(lines: Lines, wanted: Sequence[str]) -> tuple[list[str], Lines | None]:
    """The header, and the rows that are not empty.

    If no header has a wanted column, it is the likeliest header and None.
    """
    head = _head_of(lines)
    if (at := _header_among(head, wanted)) is None:
        return max((cells for _, cells in head[:6]), key=_filled, default=[]), None
    return head[at][1], chain(head[at + 1 :], (line for line in lines if _filled(line[1])))


def _csv_lines(text: str, name: str, delimiter: str, strict: bool) -> Lines:
    number = 0
    try:
        for number, cells in enumerate(
            csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=strict), start=1
        ):
            yield number, cells
    except csv.Error as cause:
        raise InputError(
            f"Row {number + 1} of {name} is not valid CSV ({cause}). Close its quotes, and double any inside a cell."
        ) from None


def csv_rows(text: str, name: str, wanted: Sequence[str]) -> tuple[list[str], Lines | None]:
    """Like `below_header`.

    It picks the separator that gives a wanted column, the widest header, and rows that fit that header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))

    def merit(delimiter: str) -> tuple[bool, int, bool]:
        header, rows = below_header(_csv_lines(text[:1_000_000], name, delimiter, False), wanted)
        fits = not any(_filled(cells[len(header) :]) for _, cells in islice(rows or (), 1000))
        return rows is not None, _filled(header), fits

    delimiter = max(",;\t|", key=merit)
    # Tab-separated text seldom quotes, so a quote there may be the cell's own.
    if delimiter == "\t" and not _is_quoted(text, name):
        lines: Lines = ((number, line.split("\t")) for number, line in enumerate(re.split("\r\n?|\n", text), start=1))
    else:
        lines = _csv_lines(text, name, delimiter, True)
    header, rows = below_header(lines, wanted)
    return header, rows and _within(rows, len(header), name)


def _is_quoted(text: str, name: str) -> bool:
    try:
        return all(True for _ in _csv_lines(text, name, "\t", True))
    except InputError:
        return False


def _within(rows: Lines, width: int, name: str) -> Lines:
    for number, cells in rows:
        if _filled(cells[width:]):
            raise InputError(
                f"Row {number} of {name} has more cells than its header. Quote text that holds a separator."
            )
        yield number, cells
