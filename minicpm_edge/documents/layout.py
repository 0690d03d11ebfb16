"""Text at places on a page, as lines and tables. A PDF does not say which is which."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

# In a line's heights: wider gaps part two cells and two tables, and a longer run is a line of prose.
_CELL_GAP, _TABLE_GAP, _PROSE = 0.8, 3, 12
_LIST_MARK = re.compile(r"\W|\(?\w{1,3}[.)]|\d+(\.\d+)+\.?")
Span = tuple[float, float]


@dataclass
class TextRun:
    """Characters side by side."""

    text: str
    left: float
    right: float
    middle: float  # upwards
    height: float

    def is_level_with(self, other: "TextRun") -> bool:
        return abs(self.middle - other.middle) <= max(self.height, other.height) / 2

    def extend(self, other: "TextRun") -> bool:
        """Whether it is near enough, on either side, since some scripts run leftwards."""
        gap = max(other.left - self.right, self.left - other.right)
        if near := gap <= _CELL_GAP * max(self.height, other.height) and self.is_level_with(other):
            # A footnote's mark, or a power, must not pass for a number's last digit.
            is_raised = other.middle - self.middle > self.height / 8 and other.height < 0.85 * self.height
            follows_a_number = is_raised and re.search(r"(?<![\^\d])\d+$", self.text[-40:])
            self.text += f"^{other.text}" if follows_a_number and other.text.isdigit() else other.text
            self.left, self.right = min(self.left, other.left), max(self.right, other.right)
            if other.height > self.height:
                self.middle, self.height = other.middle, other.height
        return near


def _rows(runs: list[TextRun]) -> list[list[TextRun]]:
    """Those that follow each other on one level."""
    rows: list[list[TextRun]] = []
    for run in runs:
        if rows and rows[-1][0].is_level_with(run):
            rows[-1].append(run)
        else:
            rows.append([run])
    return [sorted(row, key=lambda run: run.left) for row in rows]


def _is_cells(row: list[TextRun]) -> bool:
    return len(row) > 2 or (len(row) == 2 and not _LIST_MARK.fullmatch(row[0].text.strip()))


def _columns(runs: list[TextRun], known: list[Span]) -> list[Span]:
    columns: list[Span] = []
    for left, right in sorted([*known, *((run.left, run.right) for run in runs)]):
        if columns and left <= columns[-1][1]:
            columns[-1] = columns[-1][0], max(right, columns[-1][1])
        else:
            columns.append((left, right))
    return columns


def _table(rows: list[list[TextRun]], columns: list[Span]) -> Iterator[str]:
    """An empty cell keeps its place. Neighbours that share no row are one column, as a header and its numbers are."""
    merged: list[list[str]] = []
    for left, right in columns:
        cells = [" | ".join(run.text.strip() for run in row if left <= run.left <= right) for row in rows]
        if merged and not any(map(all, zip(merged[-1], cells, strict=True))):
            cells = [one or other for one, other in zip(merged.pop(), cells, strict=True)]
        merged.append(cells)
    yield from (f"| {' | '.join(cells)} |" for cells in zip(*merged, strict=True))


def _lines(rows: list[list[TextRun]]) -> Iterator[str]:
    table: list[list[TextRun]] = []
    columns: list[Span] = []
    for row in rows:
        merged = _columns(row, columns)
        # A row goes on with a table if it neither bridges two columns, nor is a line of prose below it.
        fits = all(sum(left <= start <= right for start, _ in columns) < 2 for left, right in merged)
        is_near = table and 0 < table[-1][0].middle - row[0].middle < _TABLE_GAP * row[0].height
        if is_near and fits and (len(row) > 1 or row[0].left > columns[0][1]):
            table, columns = [*table, row], merged
            continue
        yield from _table(table, columns)
        table, columns = ([row], _columns(row, [])) if _is_cells(row) else ([], [])
        if not table:
            yield " ".join(run.text.strip() for run in row)
    yield from _table(table, columns)


def laid_out(runs: list[TextRun]) -> str:
    """From the top down; but prose in columns is read in the order that it was drawn in, which is a column's."""
    by_place = sorted(runs, key=lambda run: -run.middle)
    prose = (run for run in by_place if run.right - run.left > _PROSE * run.height)
    abreast = sum(
        max(one.left, other.left) > min(one.right, other.right) and one.middle - other.middle < 1.5 * one.height
        for one, other in pairwise(prose)
    )
    return "\n".join(_lines(_rows(runs if abreast > 5 else by_place)))
