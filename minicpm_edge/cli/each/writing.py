"""Each answer as a line of text, a line of JSON, or a row of CSV."""

import io
import json
import os
import stat
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from minicpm_edge import Error, Reply, Table
from minicpm_edge.cli.console import for_stdout, in_flags, printable, say
from minicpm_edge.cli.each.answering import AnswerJob, Outcome
from minicpm_edge.text.values import map_strings


def write_text(job: AnswerJob, outcome: Outcome) -> None:
    text = outcome.text if isinstance(outcome, Reply) else in_flags(f"error: {outcome}") if outcome else ""
    print(for_stdout(text.strip("\n")).replace("\n", "\\n"))


def write_json(job: AnswerJob, outcome: Outcome) -> None:
    failed = {"error": in_flags(str(outcome))} if isinstance(outcome, Error) else {"skipped": True}
    print(json.dumps(job.label | (asdict(outcome) if isinstance(outcome, Reply) else failed)))


class _Shown(io.StringIO):
    def write(self, text: str) -> int:
        return sys.stdout.write(printable(text))


def _fields_of(schema: Any) -> list[str]:
    """The schema's field names, if it is a plain object whose answers can have no other fields."""
    is_plain = isinstance(schema, Mapping) and not schema.keys() & {"allOf", "anyOf", "oneOf", "patternProperties"}
    return list(schema.get("properties") or ()) if is_plain and not schema.get("additionalProperties") else []


class CsvWriter:
    """The table, with the answer or the schema's fields as new columns. Its own cells go out as they came in."""

    def __init__(self, table: Table, schema: Any) -> None:
        target, self._fields = os.fstat(sys.stdout.fileno()), _fields_of(schema)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        self._is_a_file = stat.S_ISREG(target.st_mode)
        if self._is_a_file and not target.st_size:
            sys.stdout.write("\ufeff")  # Without it, Excel takes the file for an old encoding.
        self._add_row = table.writer(_Shown() if sys.stdout.isatty() else sys.stdout, *self._fields or ["answer"])

    def _values(self, reply: Reply) -> list[Any]:
        if self._fields:
            return list(map(reply.parsed.get, self._fields)) if isinstance(reply.parsed, dict) else []
        return [reply.text.strip() if reply.parsed is None else reply.parsed]

    def write(self, job: AnswerJob, outcome: Outcome) -> None:
        assert job.row
        values = self._values(outcome) if isinstance(outcome, Reply) else []
        # A pipe often ends at a terminal, so control characters in the model's text are replaced there too.
        self._add_row(job.row, *(values if self._is_a_file else map_strings(values, for_stdout)))

    def close(self) -> None:
        if count := self._add_row.guarded:
            cells = "1 cell" if count == 1 else f"{count:,} cells"
            say(f"{cells} of the table could run as a formula in a spreadsheet, and got a ' in front.", "yellow")
