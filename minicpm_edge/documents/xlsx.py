"""Excel's workbooks, with each cell about as Excel shows it."""

import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any

import openpyxl

from minicpm_edge.documents.limits import MAX_MARKUP_BYTES, joined, without_pictures
from minicpm_edge.errors import InputError
from minicpm_edge.files.tables import Lines

# Empty cells count: one far to the right makes its whole row that long.
_MAX_CELLS = 5_000_000
_MAX_TAGS = 4_000_000


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        # This is how Excel writes control characters.
        return re.sub("_x([0-9A-F]{4})_", lambda code: chr(int(code[1], 16)), str(value)).replace("\r\n", "\n")
    if re.fullmatch("0{2,20}", cell.number_format) and isinstance(value, int):  # a postal code
        return str(value).zfill(len(cell.number_format))
    if re.fullmatch(r"[0#.,]+%", cell.number_format):
        return f"{value * 100:.15g}%"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def sheets(data: bytes, name: str) -> Iterator[tuple[str, bool, Lines]]:
    """Each one's title, whether it is hidden, and its rows. A formula that was never calculated is given as itself."""
    archive, cells = without_pictures(data, name, 2 * MAX_MARKUP_BYTES, _MAX_TAGS), 0

    def lines(values: Any, formulas: Any) -> Lines:
        nonlocal cells
        for sheet in (values, formulas):
            sheet.reset_dimensions()  # Some programs state too small a size, and the rest would be lost.
        for number, (row, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), start=1):
            if (cells := cells + len(row) + 1) > _MAX_CELLS:
                raise InputError(f"{name} has more than the limit of {_MAX_CELLS:,} cells. Save a part of it.")
            # A formula whose value is the empty string has that type.
            pairs = zip(row, written, strict=True)
            yield number, [_shown(own if cell.value is None and cell.data_type == "n" else cell) for cell, own in pairs]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which hold no text
        books = [
            openpyxl.load_workbook(archive, read_only=True, data_only=only, keep_links=False) for only in (True, False)
        ]
        for values, formulas in zip(*(book.worksheets for book in books), strict=True):
            yield values.title, values.sheet_state != "visible", lines(values, formulas)


def _markdown(data: bytes, name: str) -> Iterator[str]:
    for title, hidden, lines in sheets(data, name):
        begun = False
        for _, cells in lines:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells and not begun:
                yield f"\n## {title}{' (hidden)' if hidden else ''}\n"
            if cells:
                begun = True
                yield "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def read(data: bytes, name: str) -> str:
    return joined(_markdown(data, name), name)
