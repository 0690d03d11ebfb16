"""Results set side by side: the models of one run, or saved runs."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minicpm_edge.benchmark.conditions import conditions, differences, heading
from minicpm_edge.benchmark.results import Result
from minicpm_edge.benchmark.speculation_tables import speculation_tables
from minicpm_edge.benchmark.speed_tables import detailed_tables, speed_tables
from minicpm_edge.benchmark.summary_tables import draft_gain, quality, summary
from minicpm_edge.benchmark.tables import Figure, ResultTable, figure
from minicpm_edge.files.tables import as_cell


class Report(NamedTuple):
    heading: list[str]
    tables: list[ResultTable]


def _tables(result: Result, details: bool) -> list[ResultTable]:
    tables = [summary(result), draft_gain(result), quality(result), *speed_tables(result)]
    tables += [*detailed_tables(result), *speculation_tables(result)] if details else []
    return [table for table in tables if table.rows]


def _sections(results: Sequence[Result], details: bool) -> Iterator[tuple[str, list[tuple[int, ResultTable]], str]]:
    """Each title, the results that have such a table, and their notes."""
    by_title: dict[str, list[tuple[int, ResultTable]]] = {}
    for index, result in enumerate(results):
        for table in _tables(result, details):
            by_title.setdefault(table.title, []).append((index, table))
    for title, tables in by_title.items():
        yield title, tables, " ".join(dict.fromkeys(table.note for _, table in tables if table.note))


def _cells(table: ResultTable) -> list[dict[str, str]]:
    return [dict(zip(table.header, row, strict=False)) for row in table.rows]


def report(results: Sequence[Result], details: bool) -> Report:
    """Several models share each table."""
    if len(results) == 1:
        return Report(heading(results), _tables(results[0], details))
    names = [result.model["model"].rpartition("/")[2] for result in results]
    names = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, start=1)]
    merged = []
    for title, tables, note in _sections(results, details):
        rows = [{"model": names[index]} | cells for index, table in tables for cells in _cells(table)]
        header = list(dict.fromkeys(name for row in rows for name in row))
        merged.append(ResultTable(title, header, [[row.get(name, "-") for name in header] for row in rows], note))
    return Report(heading(results), [table for table in (differences(results, names), *merged) if table.rows])


def _against_first(first: Figure, others: Sequence[Figure]) -> Iterator[str]:
    yield first
    for other in others:
        yield other
        ratio = other.value / first.value if first.value and other.value is not None else None
        yield figure(ratio, text=f"{ratio or 0:.2f}x")


def comparison(results: Sequence[Result], files: Sequence[str]) -> Report:
    """Every figure that any of them has, and its ratio to the first one's."""
    letters = [chr(ord("A") + index % 26) + str(index // 26 or "") for index in range(len(results))]
    columns = [letters[0], *(name for letter in letters[1:] for name in (letter, f"{letter} / {letters[0]}"))]
    compared = [differences(results, letters)]
    for title, tables, note in _sections(results, details=True):
        found: dict[tuple[str, ...], list[Figure]] = {}
        for index, cells in ((index, cells) for index, table in tables for cells in _cells(table)):
            labels = {name: cell for name, cell in cells.items() if not isinstance(cell, Figure)}
            for name, cell in cells.items():
                if isinstance(cell, Figure) and cell.value is not None:
                    found.setdefault((*labels.values(), name), [figure(None)] * len(results))[index] = cell
        rows = [[*key, *_against_first(first, others)] for key, (first, *others) in found.items()]
        compared.append(ResultTable(title, [*labels, "figure", *columns], rows, note))
    named = "; ".join(f"{letter}: {file}" for letter, file in zip(letters, files, strict=True))
    verdict = "Trust a difference only where the intervals do not overlap." + (
        "" if compared[0].rows else " The conditions are the same."
    )
    return Report([named, *heading(results), verdict], [table for table in compared if table.rows])


def _for_spreadsheet(cell: str) -> object:
    if isinstance(cell, Figure):
        return "" if cell.value is None else f"{cell.value:.6g}"
    return as_cell(cell)


def as_csv(results: Sequence[Result], details: bool) -> str:
    """A line for each row of each table, with plain numbers, and with its conditions."""
    own = [
        ({"table": table.title, "model": result.model["model"]} | cells, conditions(result))
        for result in results
        for table in _tables(result, details)
        for cells in _cells(table)
    ]
    header = dict.fromkeys(name for side in zip(*own, strict=True) for cells in side for name in cells)
    writer = csv.DictWriter(text := io.StringIO(), list(header), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _for_spreadsheet(cell) for name, cell in (given | cells).items()} for cells, given in own)
    return text.getvalue()
