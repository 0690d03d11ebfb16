"""A line or a row as a request."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from minicpm_edge import Engine, InputError, Stream, Table
from minicpm_edge.cli.attachments import compose
from minicpm_edge.cli.each.answering import Job
from minicpm_edge.cli.settings import Settings
from minicpm_edge.files.text import parse_json
from minicpm_edge.options import REQUEST, overridden, suggest
from minicpm_edge.system_prompt import default_system

_RECORD = re.compile(r"""\s*\{\s*["'}]""")
_OPENS_A_DOCUMENT = re.compile(r"""\s*(\[\s*\{\s*".*|\[\s*\{?\s*|\{\s*|\[\s*".*"\s*[],]\s*)""")


def _one_to_a_line(lines: Iterator[str | InputError]) -> Iterator[str | InputError]:
    """The lines of one JSON document would each be answered as a prompt, its brackets too."""
    for line in lines:
        if isinstance(line, str) and _OPENS_A_DOCUMENT.fullmatch(line):
            raise InputError(
                "The input is one JSON document, and --each takes one record on each line. "
                "Convert it, as with `jq -c '.[]'`."
            )
        yield line
        if line != "":
            break
    yield from lines


def _refuse_request_fields(record: dict[str, Any]) -> None:
    """A line may hold any data. One-word keys, such as `context`, are likelier to be that than a server's field."""
    if compound := [name for name in record if "_" in name and name not in REQUEST]:
        from minicpm_edge.server.fields import FIELDS

        if name := next(filter(FIELDS.__contains__, compound), None):
            raise InputError(f"{name} is a field of a server's request, and not an option. {suggest(name, REQUEST)}")


class Jobs:
    def __init__(self, engine: Engine, settings: Settings, files: Sequence[str], instruction: str) -> None:
        self._engine, self._settings, self._files, self._instruction = engine, settings, files, instruction

    def _ask(self, line: str, label: dict[str, Any]) -> Stream:
        is_record = _RECORD.match(line)
        given = parse_json(line, "The line", "Put one object on each line.") if is_record else {}
        record = {name: value for name, value in given.items() if value is not None}
        label |= {"id": record["id"]} if isinstance(record.get("id"), str | int) else {}
        if "prompt" not in given and "messages" not in given:
            if is_record and not self._instruction:
                raise InputError(
                    'The line has no "prompt" or "messages". Add one, or give an instruction to apply to it.'
                )
            record = {"prompt": line}
        _refuse_request_fields(record)
        return self._start(record)

    def _start(self, record: dict[str, Any]) -> Stream:
        own = {name: value for name, value in record.items() if name in REQUEST}
        options = overridden(self._settings.request, own)
        messages = record.get("messages")
        if messages is None:
            if not isinstance(record.get("prompt"), str) or not record["prompt"].strip():
                raise InputError('The line\'s "prompt" is not text. Give a string.')
            text = compose(*self._files, record["prompt"], self._instruction)
            if options.get("raw"):
                return self._engine.stream(text, **options)
            messages = [{"role": "user", "content": text}]
        elif not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
            raise InputError('The line\'s "messages" is not a list of messages. Give each a role and content.')
        elif self._files or self._instruction:
            messages = [*messages, {"role": "user", "content": compose(*self._files, self._instruction)}]
        return self._engine.stream(default_system(messages, record.get("system", self._settings.system)), **options)

    def of_lines(self, lines: Iterator[str | InputError]) -> Iterator[Job]:
        for number, line in enumerate(_one_to_a_line(lines), start=1):
            job = Job(f"Line {number}", {"line": number}, None)
            try:
                job.work = (
                    line if isinstance(line, InputError) else self._ask(line, job.label) if line.strip() else None
                )
            except InputError as error:
                job.work = error
            if job.work:
                yield job

    def of_rows(self, table: Table) -> Iterator[Job]:
        """A cell is only ever text, whatever it looks like."""
        for row in table.rows:
            label = {"row": row.number, "cells": dict(zip(table.columns, row.cells, strict=True))}
            job = Job(f"Row {row.number}", label, None, row)
            try:
                job.work = self._start({"prompt": row.text}) if row.text else None
            except InputError as error:
                job.work = error
            yield job
