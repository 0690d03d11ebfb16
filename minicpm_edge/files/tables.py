"""A table as people save it: any separator, a title above the header, empty rows. And one that is safe to open."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

from minicpm_edge.errors import InputError

# Rows with their numbers, as a spreadsheet counts them.
Lines = Iterator[tuple[int, list[str]]]
_ROWS_ABOVE_A_HEADER = 30
_MAX_CELL_CHARACTERS = 100_000_000
_FORMULA = re.compile(r"(?!-\d[\d.,]*([eE][+-]?\d+)?%?\Z)(\s*[=+\-@＝＋－＠]|[\t\r])")


@dataclass(frozen=True)
class Row:
    number: int  # as the spreadsheet, or the editor, shows it
    cells: list[Any]  # one for each column
    text: str  # of the column that was asked for


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Row]

    def writer(self, stream: IO[str], *added: str) -> Callable[..., None]:
        """Begins a CSV with these columns added. The function that it gives takes a row, and their values."""
        write, columns = csv.writer(stream).writerow, list(self.columns)
        for name in added:
            taken = set(map(column_key, columns))
            names = chain([name], (f"{name}_{number}" for number in range(2, len(columns) + 3)))
            columns.append(next(name for name in names if column_key(name) not in taken))
        write(map(as_cell, columns))
        return lambda row, *values: write(map(as_cell, [*row.cells, *values, *[None] * (len(added) - len(values))]))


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
    """The first row that names a wanted column. A title may have the same word, and then stands alone in its row."""
    keys = set(map(column_key, wanted))
    widths = [_filled(cells) for _, cells in head]
    # Right below a row as full as itself, it is data that happens to hold the word.
    data = {
        at for at in range(1, len(head)) if head[at - 1][0] + 1 == head[at][0] and widths[at - 1] >= max(3, widths[at])
    }
    naming = [at for at, (_, cells) in enumerate(head) if keys.intersection(map(column_key, cells)) and at not in data]
    return next((at for at in naming if widths[at] > 1), naming[0] if naming else None)


def _head_of(lines: Lines) -> list[tuple[int, list[str]]]:
    return list(islice((line for line in lines if _filled(line[1])), _ROWS_ABOVE_A_HEADER))


def below_header(lines: Lines, wanted: Sequence[str]) -> tuple[list[str], Lines | None]:
    """The header, and the rows that are not empty; or the likeliest header and None, if it has no wanted column."""
    head = _head_of(lines)
    if (at := _header_among(head, wanted)) is None:
        return max((cells for _, cells in head[:6]), key=_filled, default=[]), None
    return head[at][1], chain(head[at + 1 :], (line for line in lines if _filled(line[1])))


def _csv_lines(text: str, name: str, delimiter: str, strict: bool) -> Lines:
    number = 0
    try:
        for number, cells in enumerate(csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict), start=1):
            yield number, cells
    except csv.Error as cause:
        raise InputError(
            f"Row {number + 1} of {name} is not valid CSV ({cause}). Close its quotes, and double any inside a cell."
        ) from None


def csv_rows(text: str, name: str, wanted: Sequence[str]) -> tuple[list[str], Lines | None]:
    """As `below_header`, with the separator that gives a wanted column, the widest header, and rows that fit it."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))

    def merit(delimiter: str) -> tuple[bool, int, bool]:
        header, rows = below_header(_csv_lines(text[:1_000_000], name, delimiter, False), wanted)
        fits = not any(_filled(cells[len(header) :]) for _, cells in islice(rows or (), 1000))
        return rows is not None, _filled(header), fits

    delimiter = max(",;\t|", key=merit)
    # Tab-separated text seldom quotes, so a quote there may be the cell's own.
    if delimiter == "\t" and not _is_quoted(text, name):
        lines: Lines = ((number, line.split("\t")) for number, line in enumerate(text.split("\n"), start=1))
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
