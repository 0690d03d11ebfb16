"""Excel's workbooks, with each cell as Excel shows it. Sheets are streamed, so only their text is held in memory."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

from minicpm_edge.documents.file import File
from minicpm_edge.documents.limits import check_cells, joined
from minicpm_edge.documents.office.archives import Archive, Element, relationship_id
from minicpm_edge.documents.office.markdown import table_row
from minicpm_edge.documents.office.number_formats import NumberFormat, formats_of, formatted
from minicpm_edge.files.tables import Lines

_TRUE = ("1", "true")
_BATCH_ROWS, _COLUMNS = 256, 16_384
_SCRIPTS = {"superscript": "<sup>{}</sup>", "subscript": "<sub>{}</sub>"}
# A cell's text, or a number that still has to be formatted.
Value = str | tuple[float, NumberFormat]


class Sheet(NamedTuple):
    title: str
    is_hidden: bool
    lines: Lines


@cache
def _column(letters: str) -> int:
    return min(_COLUMNS, sum((ord(letter) - 64) * 26**place for place, letter in enumerate(letters[:4].upper()[::-1])))


def _unescaped(text: str) -> str:
    """This is how Excel writes control characters."""
    if "_x" in text:
        text = re.sub("_x([0-9A-Fa-f]{4})_", lambda code: chr(int(code[1], 16)), text)
    return text.replace("\r\n", "\n")


def _string(item: Element) -> str:
    text = ""
    for part in item:
        if (tag := str(part.tag)).endswith("}t"):
            text += part.text or ""
        elif tag.endswith("}r") and (own := part.findtext("{*}t", "")):
            script = part.find("{*}rPr/{*}vertAlign")
            text += _SCRIPTS.get("" if script is None else script.get("val", ""), "{}").format(own)
    return _unescaped(text)


class Workbook:
    def __init__(self, file: File, leave_out_hidden: bool) -> None:
        """`leave_out_hidden` is for hidden rows and columns."""
        self._file, self._leave_out_hidden, self._cells = file, leave_out_hidden, 0
        self.archive = archive = Archive(file)
        main = archive.paths(r"xl/workbook\w*\.xml")[0]
        self._root, self._parts = archive.xml(main), archive.relationships(main)
        self._from_1904 = any(each.get("date1904") in _TRUE for each in self._root.iterfind("{*}workbookPr"))
        self._formats = dict(enumerate(formats_of(archive.xml(archive.related(main, "styles")))))
        strings = archive.paths(f"(?i){re.escape(archive.related(main, 'sharedStrings'))}")
        self._strings = [_string(item) for path in strings for item in archive.stream(path, "si")]

    def sheets(self) -> Iterator[Sheet]:
        for sheet in self._root.iterfind("{*}sheets/{*}sheet"):
            if (part := self._parts.get(relationship_id(sheet))) and part.kind == "worksheet":
                is_hidden = sheet.get("state", "visible") != "visible"
                yield Sheet(_unescaped(sheet.get("name", "")), is_hidden, self._lines(part.path))

    def _value(self, cell: Element) -> Value:
        kind, value, formula = cell.get("t", "n"), "", ""
        for child in cell:
            if (tag := str(child.tag)).endswith("}v"):
                value = child.text or ""
            elif tag.endswith("}is"):
                return _string(child)
            elif tag.endswith("}f") and child.text:
                formula = f"={child.text}"
        if not value.strip():
            return formula if kind == "n" else value  # It was never calculated.
        if kind == "s":
            return self._strings[int(value)]
        if kind == "b":
            return "TRUE" if value in _TRUE else "FALSE"
        if kind != "n":
            return value.removesuffix("Z").removesuffix("T00:00:00") if kind == "d" else _unescaped(value)
        if number_format := self._formats.get(int(cell.get("s") or 0)):
            return float(value), number_format
        return value if value.isdigit() else f"{float(value):.15g}"

    def _rows(self, path: str) -> Iterator[tuple[int, list[Value]]]:
        number, hidden = 0, set[int]()
        for row in self.archive.stream(path, "col", "row"):
            is_hidden = self._leave_out_hidden and row.get("hidden") in _TRUE
            if str(row.tag).endswith("}col"):
                hidden.update(
                    range(int(row.get("min", 1)) - 1, min(int(row.get("max", 0)), _COLUMNS)) if is_hidden else ()
                )
                continue
            number, column, values = int(row.get("r") or number + 1), 0, list[Value]()
            for cell in row:
                column = _column(cell.get("r", "").rstrip("0123456789")) or column + 1
                if len(cell) and (value := self._value(cell)):
                    values += [""] * (column - len(values))
                    values[column - 1] = value
            # Empty cells count: one far to the right makes its whole row that long.
            self._cells += len(values) + 1
            check_cells(self._cells, self._file.name)
            shown = (
                [] if is_hidden else [each for at, each in enumerate(values) if at not in hidden] if hidden else values
            )
            if shown is not values and sum(map(bool, shown)) < sum(map(bool, values)):
                self._file.tell("hidden rows and columns were left out.")
            yield number, shown

    def _lines(self, path: str) -> Lines:
        rows = self._rows(path)
        while batch := list(islice(rows, _BATCH_ROWS)):
            numbers = list({value for _, values in batch for value in values if isinstance(value, tuple)})
            texts = dict(zip(numbers, formatted(numbers, self._from_1904) if numbers else [], strict=True))
            for number, values in batch:
                yield number, [value if isinstance(value, str) else texts[value] for value in values]


def _markdown(book: Workbook) -> Iterator[str]:
    for title, is_hidden, lines in book.sheets():
        rows = (cells for _, cells in lines if any(map(str.strip, cells)))
        for number, cells in enumerate(rows):
            if number == 0:
                yield f"\n## {title}{' (hidden)' if is_hidden else ''}\n"
            yield table_row(" ".join(cell.split()) for cell in cells)


def read(file: File) -> str:
    book = Workbook(file, leave_out_hidden=True)
    if book.archive.paths(r"xl/(charts|media|ctrlProps|activeX|embeddings)/.+|xl/comments.+") or any(
        b"txBody" in book.archive[path] for path in book.archive.paths(r"xl/drawings/[^/]+\.xml")
    ):
        file.tell("only cells are read, and not its charts, pictures, text boxes, tick boxes or notes.")
    return joined(_markdown(book), file.name)
