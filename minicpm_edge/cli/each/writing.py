"""Each answer as a line of text, a line of JSON, or a row of CSV."""

import io
import json
import os
import stat
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from minicpm_edge import Error, Reply, Table
from minicpm_edge.cli.console import in_flags, printable
from minicpm_edge.cli.each.answering import Job, Outcome


def write_text(job: Job, outcome: Outcome) -> None:
    text = outcome.text if isinstance(outcome, Reply) else in_flags(f"error: {outcome}") if outcome else ""
    print(printable(text.strip("\n")).replace("\n", "\\n"))


def write_json(job: Job, outcome: Outcome) -> None:
    failed = {"error": in_flags(str(outcome))} if isinstance(outcome, Error) else {"skipped": True}
    print(json.dumps(job.label | (asdict(outcome) if isinstance(outcome, Reply) else failed)))


class _Shown(io.StringIO):
    """A pipe often ends at a terminal."""

    def write(self, text: str) -> int:
        return sys.stdout.write(printable(text))


def _fields_of(schema: Any) -> list[str]:
    """Only of a plain object, where they are all that an answer can hold."""
    is_plain = isinstance(schema, Mapping) and not schema.keys() & {"allOf", "anyOf", "oneOf", "patternProperties"}
    return list(schema.get("properties") or ()) if is_plain and not schema.get("additionalProperties") else []


def csv_writer(table: Table, schema: Any) -> Callable[[Job, Outcome], None]:
    """The table, with the answer or the schema's fields as new columns."""
    target, fields = os.fstat(sys.stdout.fileno()), _fields_of(schema)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    if (is_a_file := stat.S_ISREG(target.st_mode)) and not target.st_size:
        sys.stdout.write("\ufeff")  # Without it, Excel takes the file for an old encoding.
    add_row = table.writer(sys.stdout if is_a_file else _Shown(), *fields or ["answer"])

    def write(job: Job, outcome: Outcome) -> None:
        if not isinstance(outcome, Reply):
            add_row(job.row)
        elif fields:
            add_row(job.row, *map(outcome.parsed.get, fields) if isinstance(outcome.parsed, dict) else ())
        else:
            add_row(job.row, outcome.text.strip() if outcome.parsed is None else outcome.parsed)

    return write
