"""Cuts a page into the regions that are read one after another, such as columns of prose and sidebars.

Both those and a table's columns have a gutter between them. The difference is in the text, and in the order of
drawing: a program draws prose one column at a time, and nearly always draws a table one row at a time.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from minicpm_edge.documents.layout.runs import Row, TextRun, rows_of

_LEAST_LINES, _MOST_GUTTERS = 3, 100


class _Gutter(NamedTuple):
    x: float
    start: int  # It runs through these rows.
    end: int


def _gutters(rows: list[Row]) -> Iterator[_Gutter]:
    """The strips that no run crosses, each for as many rows as it lasts."""
    strips: list[tuple[float, float, int]] = []  # left, right, first row
    for at, row in enumerate([*rows, [TextRun("", -math.inf, math.inf, 0, 1)]]):
        gaps, edge = [], -math.inf
        for run in row:
            gaps += [(edge, run.left)] if run.left > edge else []
            edge = max(edge, run.right)
        gaps += [(edge, math.inf)] if edge < math.inf else []
        lasting, filled = [], set()
        for left, right, start in strips:
            within = [gap for gap in gaps if min(right, gap[1]) > max(left, gap[0])]
            lasting += [(max(left, gap[0]), min(right, gap[1]), start) for gap in within]
            filled.update(within)
            if not within and math.isfinite(right - left) and at - start >= _LEAST_LINES:
                yield _Gutter((left + right) / 2, start, at)
        strips = [*lasting, *((*gap, at) for gap in gaps if gap not in filled)][:_MOST_GUTTERS]


def _share(tests: list[bool]) -> float:
    return sum(tests) / max(1, len(tests))


def _flows(lines: list[TextRun]) -> float:
    """The share of these lines that go on with a sentence from a full line above."""
    width = sorted(line.right - line.left for line in lines)[len(lines) * 3 // 4]

    def goes_on(above: TextRun, line: TextRun) -> bool:
        first, fullness = line.text[0], (above.right - above.left) / max(width, 1)
        if not first.isalpha() or first.isupper() or above.middle - line.middle > 2.2 * line.height:
            return False
        # A script with no capitals shows it only by the line above.
        return fullness > 0.65 and " " in above.text if first.islower() else fullness > 0.9 and len(above.text) > 7

    return _share([goes_on(above, line) for above, line in pairwise(lines)])


def _is_prose(lines: list[TextRun]) -> bool:
    # A paper's column may be mostly formulas or code.
    return _flows(lines) > 0.3 or _share([line.is_long for line in lines]) > (0.2 if len(lines) > 20 else 0.5)


def _split(rows: list[Row], x: float) -> list[list[TextRun]] | None:
    """The regions on the two sides of a gutter, in reading order. None if the gutter is a table's."""
    halves = [([run for run in row if run.left < x], [run for run in row if run.left >= x]) for row in rows]
    # The runs that face the gutter.
    sides = [left[-1] for left, _ in halves if left], [right[0] for _, right in halves if right]
    if (shorter := min(map(len, sides))) < _LEAST_LINES - 1:
        return None
    # A table's cells start on the very same level as their neighbours.
    level = sum(
        abs(left[-1].middle - right[0].middle) < right[0].height / 10 for left, right in halves if left and right
    )
    is_staggered, are_prose = shorter > 8 and level < shorter / 2, [_is_prose(side) for side in sides]
    if not (is_staggered or any(are_prose)):
        return None
    runs = sorted((run for row in rows for run in row), key=lambda run: run.order)
    streaks = [list(streak) for _, streak in groupby(runs, lambda run: run.left < x)]
    long = [streak for streak in streaks if len(rows_of(streak)) >= min(_LEAST_LINES, shorter)]
    if len({streak[0].left < x for streak in long}) < 2 or sum(map(len, long)) < 0.6 * len(runs):
        # Some programs draw a whole line of the page at a time, and then only the text can tell.
        is_by_line = len(streaks) > 1.5 * shorter and shorter > _LEAST_LINES
        if is_by_line and all(_flows(side) > 0.55 for side in sides):
            first = next(at for at, (left, _) in enumerate(halves) if left)  # Above it may be a title.
            title = [run for row in rows[:first] for run in row]
            return [title, *([run for half in halves[first:] for run in half[side]] for side in (0, 1))]
        return None
    if not all(are_prose):
        # A sidebar is drawn at one go, and is no column of figures.
        if len(long) > 4 or any(_share([run.is_number for run in side]) > 0.5 for side in sides):
            return None
        if not is_staggered and max(map(_flows, sides)) < 0.3:
            return None
    # What is drawn back and forth across the gutter, such as a table below the columns, stays together.
    regions: list[list[TextRun]] = []
    for is_long, alike in groupby(streaks, lambda streak: streak in long):
        group = list(alike)
        regions += group if is_long else [[run for streak in group for run in streak]]
    return regions


def regions_of(runs: list[TextRun]) -> Iterator[list[Row]]:
    rows = rows_of(runs)
    for x, start, end in sorted(_gutters(rows), key=lambda gutter: gutter.start - gutter.end)[:_MOST_GUTTERS]:
        if regions := _split(rows[start:end], x):
            above, below = ([run for row in some for run in row] for some in (rows[:start], rows[end:]))
            for region in filter(None, (above, *regions, below)):
                yield from regions_of(region)
            return
    yield rows
