"""Finds the tables among a region's rows, and puts each cell under its own column."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from minicpm_edge.documents.layout.runs import Row, TextRun, rows_of

# In the heights of the text: a wider gap ends a table. The second is for a row that has columns of its own.
_TABLE_GAP, _GAP_BEFORE_NEW_COLUMNS = 3, 1.8
# A table goes on past this many rows that have only a label, such as a heading or a label's further lines.
_MOST_LABELS = 4
_LIST_MARK = re.compile(r"\W|\(?\w{1,3}[.)]|\d+(\.\d+)+\.?|\[\d+\]")
# Chinese and Japanese have no space where a line wraps.
_WRAP = re.compile(r"(?<=[\u3000-\u9fff])\n(?=[\u3000-\u9fff])")
Span = tuple[float, float]


def _is_cells(row: Row) -> bool:
    return len(row) > 2 or (len(row) == 2 and not _LIST_MARK.fullmatch(row[0].text))


def _overlapped(left: float, right: float, columns: list[Span]) -> list[int]:
    return [at for at, column in enumerate(columns) if left <= column[1] and column[0] <= right]


def _with_signs(row: Row) -> Row:
    """Accounts set a currency's sign far to the left of its number."""
    signs = {sign: number for sign, number in pairwise(row) if sign.text in "$€£¥" and number.is_number}
    for sign, number in signs.items():
        number.text = sign.text + number.text
    return [run for run in row if run not in signs]


def _widened(columns: list[Span], row: Row) -> list[Span]:
    """The columns with this row added. A run that spans several of them changes none."""
    places = [(tuple(_overlapped(run.left, run.right, columns)), run) for run in row]
    changed: dict[int, list[Span]] = {}
    for place, alike in groupby(places, lambda pair: pair[0]):
        spans = [(run.left, run.right) for _, run in alike]
        if not place:
            changed.setdefault(-1, []).extend(spans)
        elif not place[1:]:
            # If the column has several of the row's runs, it came from a cell that spans them.
            (left, right), (own_left, own_right) = columns[place[0]], spans[0]
            changed[place[0]] = spans if spans[1:] else [(min(left, own_left), max(right, own_right))]
    return sorted([*changed.get(-1, []), *(span for at, old in enumerate(columns) for span in changed.get(at, [old]))])


def _table_end(rows: list[Row], start: int) -> int:
    columns, end, last_drawn = _widened([], rows[start]), start + 1, rows[start][-1].order
    for at in range(start + 1, len(rows)):
        row = rows[at]
        places = [_overlapped(run.left, run.right, columns) for run in row]
        most = _GAP_BEFORE_NEW_COLUMNS if places.count([]) > 1 else _TABLE_GAP
        is_near = rows[at - 1][0].middle - row[0].middle < most * row[0].height
        if not is_near or at - end > _MOST_LABELS or any(place[1:] for place in places):
            break
        if _is_cells(row) or _overlapped(row[0].left, row[0].right, columns[1:]):
            columns, end, last_drawn = _widened(columns, row), at + 1, row[-1].order
        elif end == at and rows[at - 1][0].order < row[0].order < last_drawn:  # a further line of the row's label
            end = at + 1
    return end


def _column_of(run: TextRun, columns: list[Span]) -> int:
    """The first that it overlaps, or else the nearest."""
    return min(range(len(columns)), key=lambda at: max(columns[at][0] - run.right, run.left - columns[at][1], 0))


def _columns(rows: list[Row]) -> list[Span]:
    """Neighbours that share no row are one column, as a header on the left and its numbers on the right are."""
    columns: list[Span] = []
    for row in sorted(rows, key=len, reverse=True):
        columns = _widened(columns, row)
    used, figures = [set[int]() for _ in columns], [False] * len(columns)
    for number, row in enumerate(rows):
        for run in row:
            used[at := _column_of(run, columns)].add(number)
            figures[at] |= number > 0 and run.is_number
    for figures_first in (True, False):
        for at in reversed(range(len(columns) - 1)) if figures_first else range(len(columns) - 1):
            if at + 1 >= len(columns) or used[at] & used[at + 1]:
                continue
            # Two columns of figures stay apart: no row of a statement has both a debit and a credit.
            if not (figures[at] and figures[at + 1]) and (figures[at + 1] or not figures_first):
                columns[at : at + 2] = [(columns[at][0], columns[at + 1][1])]
                used[at : at + 2], figures[at : at + 2] = [used[at] | used[at + 1]], [any(figures[at : at + 2])]
    return columns


def _continues(columns: list[Span], earlier: list[Span], tolerance: float) -> bool:
    """Whether each column after the first lines up with another one of an earlier, wider table."""
    places = [_overlapped(left, right, earlier) for left, right in columns]
    if not all(places) or any(place[1:] for place in places[1:]):
        return False
    shifts = [(own[0] - earlier[at][0], own[1] - earlier[at][1]) for own, (at, *_) in zip(columns, places, strict=True)]
    lines_up = all(min(abs(left), abs(right), abs(left + right)) < tolerance for left, right in shifts[1:])
    return lines_up and len(columns) == len({place[0] for place in places}) < len(earlier)


def _unwrapped(rows: list[Row], columns: list[Span]) -> list[Row]:
    """Joins the lines of wrapped cells, where the drawing went back up from a cell's last line to the next cell."""
    drawn: list[list[list[TextRun]]] = []  # rows, of cells, of lines
    last_column = len(columns)
    for run in sorted((run for row in rows for run in row), key=lambda run: run.order):
        column = _column_of(run, columns)
        if column == last_column and 0 < drawn[-1][-1][-1].middle - run.middle < 1.6 * run.height:
            drawn[-1][-1].append(run)
        elif column > last_column:
            drawn[-1].append([run])
        else:
            drawn.append([[run]])
        last_column = column
    # A table that is drawn a column at a time goes back up too, but then what seem to be its rows overlap.
    heights = [(max(cell[0].middle for cell in cells), min(cell[-1].middle for cell in cells)) for cells in drawn]
    if not drawn[1:] or any(bottom <= top for (_, bottom), (top, _) in pairwise(heights)):
        return rows
    runs = []
    for cells, (top, _) in zip(drawn, heights, strict=True):
        went_up = any(one[-1].middle < other[0].middle - other[0].height / 4 for one, other in pairwise(cells))
        if went_up and not any(sum(line.is_number for line in cell) > 1 for cell in cells):
            runs += [
                replace(
                    cell[0], text=_WRAP.sub("", "\n".join(line.text for line in cell)).replace("\n", " "), middle=top
                )
                for cell in cells
            ]
        else:
            runs += [line for cell in cells for line in cell]
    return rows_of(runs)


class Tables:
    """Writes a document's regions as lines.

    It remembers the columns of recent tables. A table that goes on after a heading, or on the next page, may have
    nothing in one of its columns there, and the others must not move left.
    """

    def __init__(self) -> None:
        self._recent: deque[list[Span]] = deque(maxlen=6)

    def lines(self, rows: list[Row]) -> Iterator[str]:
        rows, at = list(map(_with_signs, rows)), 0
        while at < len(rows):
            if _is_cells(rows[at]):
                yield from self._table(rows[at : (at := _table_end(rows, at))])
            else:
                yield " ".join(run.text for run in rows[at])
                at += 1

    def _table(self, rows: list[Row]) -> Iterator[str]:
        own = _columns(rows)
        has_figures = any(run.is_number for row in rows for run in row[1:])
        continued = (each for each in self._recent if has_figures and _continues(own, each, rows[0][0].height / 2))
        if (columns := next(continued, own)) is own and len(own) > 2 and rows[1:]:
            self._recent.appendleft(own)
        for row in _unwrapped(rows, columns):
            cells: list[list[str]] = [[] for _ in columns]
            for run in row:
                cells[_column_of(run, columns)].append(run.text.replace("|", "\\|"))
            yield f"| {' | '.join(map(' '.join, cells))} |"
