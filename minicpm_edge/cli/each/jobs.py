"""A line or a row as a request."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from minicpm_edge import Engine, InputError, Stream, Table
from minicpm_edge.cli.each.answering import AnswerJob
from minicpm_edge.cli.settings import Settings
from minicpm_edge.files.tables import distinct_names
from minicpm_edge.files.text import parse_json
from minicpm_edge.options import CONSTRAINTS, REQUEST, ResolvedOptions, overridden, suggest
from minicpm_edge.system_prompt import default_system, system_messages
from minicpm_edge.text.prompt.attachments import Attachment, compose
from minicpm_edge.text.prompt.instruction import instruction_for
from minicpm_edge.text.prompt.messages import Message

_RECORD = re.compile(r"""\s*\{\s*["'}]""")
_OPENS_A_DOCUMENT = re.compile(r"""\s*(\[\s*\{\s*".*|\[\s*\{?\s*|\{\s*|\[\s*".*"\s*[],]\s*)""")


def _one_to_a_line(lines: Iterator[str | InputError]) -> Iterator[str | InputError]:
    """Refuses one JSON document over several lines.

    Each of its lines, even a bracket, would be answered as a prompt.
    """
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
    """Refuses keys such as `response_format`, which would be ignored.

    A one-word key, such as `context`, is more likely the user's data.
    """
    if compound := [name for name in record if "_" in name and name not in REQUEST]:
        from minicpm_edge.server.fields import FIELDS

        if name := next(filter(FIELDS.__contains__, compound), None):
            raise InputError(f"{name} is a field of a server's request, and not an option. {suggest(name, REQUEST)}")


class Jobs:
    def __init__(self, engine: Engine, settings: Settings, files: Sequence[Attachment], instruction: str) -> None:
        self._engine, self._settings, self._files, self._instruction = engine, settings, files, instruction
        self._shown = self._shown_schema()

    def _shown_schema(self) -> str:
        """The schema's description, if the engine would add one.

        Choices stay after the line, because before it the labels are no better than chance.
        """
        options, engine = self._settings.request, self._engine
        if options.get("raw") or "schema" not in options:
            return ""
        asked = default_system([{"role": "user", "content": self._instruction}], self._settings.system)
        hidden: dict[str, Any] = options | {"show_schema": False}
        if engine.count_tokens(asked, **options) == engine.count_tokens(asked, **hidden):
            return ""
        instruction = instruction_for(ResolvedOptions(REQUEST, options))
        return instruction.text if instruction else ""

    def _ask(self, line: str, job: AnswerJob) -> Stream:
        is_record = _RECORD.match(line)
        given = parse_json(line, "The line", "Put one object on each line.") if is_record else {}
        record = {name: value for name, value in given.items() if value is not None}
        job.label |= {"id": record["id"]} if isinstance(record.get("id"), str | int) else {}
        if "prompt" not in given and "messages" not in given:
            if is_record and not self._instruction:
                raise InputError(
                    'The line has no "prompt" or "messages". Add one, or give an instruction to apply to it.'
                )
            record = {"prompt": line}
        _refuse_request_fields(record)
        return self._start(record, job)

    def _shared_part(self, options: dict[str, Any], has_its_own: bool) -> str:
        """All that every line has in common. It goes first, so that the model reads it once."""
        shows = self._shown and not has_its_own and options.get("show_schema", True)
        options["show_schema"] = options.get("show_schema", True) and not shows
        return compose(*self._files, self._instruction, self._shown if shows else "")

    def _start(self, record: dict[str, Any], job: AnswerJob) -> Stream:
        own = {name: value for name, value in record.items() if name in REQUEST}
        options, messages = overridden(self._settings.request, own), record.get("messages")
        job.is_a_value |= bool(options.keys() & CONSTRAINTS)
        if messages is None:
            if not isinstance(record.get("prompt"), str) or not record["prompt"].strip():
                raise InputError('The line\'s "prompt" is not text. Give a string.')
            if options.get("raw"):  # The model goes on from the instruction, so that must come last.
                return self._engine.stream(compose(*self._files, record["prompt"], self._instruction), **options)
            shared = self._shared_part(options, has_its_own=bool(own.keys() & CONSTRAINTS))
            messages = [{"role": "user", "content": compose(shared, record["prompt"])}]
        elif not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
            raise InputError('The line\'s "messages" is not a list of messages. Give each a role and content.')
        else:
            messages = self._around(messages)
        return self._engine.stream(default_system(messages, record.get("system", self._settings.system)), **options)

    def _around(self, messages: list[Message]) -> list[Message]:
        """Adds the files and the instruction to a conversation.

        If it ends with a reply, the instruction becomes the message to answer.
        """
        has_ended = messages[-1].get("role") == "assistant"
        first, last = compose(*self._files, "" if has_ended else self._instruction), self._instruction * has_ended
        before, after = ([{"role": "user", "content": text}] if text else [] for text in (first, last))
        system = system_messages(messages)
        return [*system, *before, *messages[len(system) :], *after]

    def of_lines(self, lines: Iterator[str | InputError]) -> Iterator[AnswerJob]:
        for number, line in enumerate(_one_to_a_line(lines), start=1):
            job = AnswerJob(f"Line {number}", {"line": number}, None)
            try:
                job.work = line if isinstance(line, InputError) else self._ask(line, job) if line.strip() else None
            except InputError as error:
                job.work = error
            if job.work:
                yield job

    def of_rows(self, table: Table, as_values: bool = False) -> Iterator[AnswerJob]:
        """A cell is only ever text, whatever it looks like."""
        names = table.columns if len(set(table.columns)) == len(table.columns) else distinct_names((), table.columns)
        for row in table.rows:
            label = {"row": row.number, "cells": dict(zip(names, row.cells, strict=True))}
            job = AnswerJob(f"Row {row.number}", label, None, row, as_values)
            try:
                job.work = self._start({"prompt": row.text}, job) if row.text else None
            except InputError as error:
                job.work = error
            yield job
