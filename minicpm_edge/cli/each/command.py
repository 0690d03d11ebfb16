"""Where `--each` reads, and how it writes."""

import io
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

import click

from minicpm_edge import InputError, Table, read_table
from minicpm_edge.cli.attachments import check_fit
from minicpm_edge.cli.each.answering import answer_each
from minicpm_edge.cli.each.jobs import Jobs
from minicpm_edge.cli.each.writing import CsvWriter, write_json, write_text
from minicpm_edge.cli.settings import Settings
from minicpm_edge.cli.stdio import piped_bytes, piped_lines
from minicpm_edge.documents.tables import table_of
from minicpm_edge.files.records import MAX_DATA_BYTES
from minicpm_edge.files.text import NAME_THE_ENCODING, decode, read_bytes, read_lines
from minicpm_edge.text.prompt.attachments import Attachment


def _table(source: str | None, columns: Sequence[str], encoding: str | None) -> Table:
    if source:
        return read_table(source, column=columns, encoding=encoding)
    return table_of(piped_bytes(MAX_DATA_BYTES), "Standard input", columns, encoding)


def _refuse_reading_the_output(source: str | None) -> None:
    with suppress(OSError, ValueError):
        read = os.stat(os.path.expanduser(source) if source else sys.stdin.fileno())
        for name, stream in ("output", sys.stdout), ("error", sys.stderr):
            if stat.S_ISREG(read.st_mode) and os.path.samestat(read, os.fstat(stream.fileno())):
                raise InputError(f"The input file is also standard {name}. Send the answers to another file.")


def _lines(source: str | None, encoding: str | None) -> Iterator[str | InputError]:
    if not source:
        return piped_lines(encoding, impatient=True)
    if source.lower().endswith((".csv", ".tsv", ".xlsx", ".xlsm", ".xls")):
        raise click.UsageError(f"{source} is a table. Say which column to answer, with --column NAME.")
    data = read_bytes(source, MAX_DATA_BYTES)
    text = decode(data, source, encoding, NAME_THE_ENCODING) if data else ""
    return read_lines(io.BufferedReader(io.BytesIO(text.encode(errors="replace"))), source)


def run_each(
    settings: Settings,
    attached: Sequence[Attachment],
    instruction: str,
    source: str | None,
    columns: Sequence[str],
    form: str,
) -> int:
    is_given = {"code": form == "code", "trace": settings.request.get("trace"), **settings.flags}
    if name := next(filter(is_given.get, ("code", "trace", "functions", "mcp")), None):
        raise click.UsageError(f"--{name} is for one reply, and --each writes many. Leave one of them out.")
    source = None if source == "-" else source
    if not source and sys.stdin.isatty():
        raise click.UsageError("--each answers the lines of standard input. Pipe them in, or add --input FILE.")
    if form == "csv" and not columns:
        raise click.UsageError("--csv adds columns to a table. Name the one to answer, with --column NAME.")
    _refuse_reading_the_output(source)
    given = _table(source, columns, settings.encoding) if columns else _lines(source, settings.encoding)
    with settings.load_engine() as engine:
        check_fit(engine, attached, instruction, settings.system, settings.request)
        jobs, write = Jobs(engine, settings, attached, instruction), write_json if form == "json" else write_text
        if not isinstance(given, Table):
            return answer_each(engine, settings, jobs.of_lines(given), write, None)
        if form != "csv":
            return answer_each(engine, settings, jobs.of_rows(given), write, len(given.rows))
        with closing(CsvWriter(given, settings.request.get("schema"))) as table:
            return answer_each(engine, settings, jobs.of_rows(given, as_values=True), table.write, len(given.rows))
