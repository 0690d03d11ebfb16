"""`run --each`: an answer for every line, written in the lines' order while many are being worked on."""

import json
import queue
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from minicpm_edge import Done, Engine, Error, InputError, Reply, Stream
from minicpm_edge.cli.attachments import compose
from minicpm_edge.cli.console import printable, progress_bar, say
from minicpm_edge.cli.render.playback import why_cut
from minicpm_edge.cli.settings import Settings
from minicpm_edge.files.text import parse_json
from minicpm_edge.options import CONSTRAINTS, LOADING, REQUEST, suggest
from minicpm_edge.system_prompt import default_system

# Lines that are asked ahead, for each that can run, so that one long answer does not leave the other places empty.
_AHEAD = 8
_RECORD = re.compile(r"""\s*\{\s*["'}]""")
_OPENS_A_DOCUMENT = re.compile(r"""\s*(\[\s*\{\s*".*|\[\s*\{?\s*|\{\s*|\[\s*".*"\s*[],]\s*)""")


@dataclass
class _Job:
    label: dict[str, Any]  # the line's number, and its own id if it has one
    work: Stream | Error


def _one_to_a_line(lines: Iterator[str | InputError]) -> Iterator[str | InputError]:
    """The lines of one JSON document would each be answered as a prompt, its brackets too."""
    for line in lines:
        if isinstance(line, str) and _OPENS_A_DOCUMENT.fullmatch(line):
            raise InputError(
                "Standard input is one JSON document, and --each takes one record on each line. "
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


class Each:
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
        own = {name: value for name, value in record.items() if name in REQUEST}
        replaced = CONSTRAINTS if own.keys() & CONSTRAINTS else ()
        options = {name: value for name, value in self._settings.request.items() if name not in replaced} | own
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

    def _feed(self, lines: Iterator[str | InputError], jobs: "queue.Queue[_Job | BaseException | None]") -> None:
        try:
            for number, line in enumerate(_one_to_a_line(lines), start=1):
                label: dict[str, Any] = {"line": number}
                try:
                    if isinstance(line, InputError):
                        raise line
                    if line.strip():
                        jobs.put(_Job(label, self._ask(line, label)))
                except InputError as error:
                    jobs.put(_Job(label, error))
            jobs.put(None)
        except BaseException as error:
            jobs.put(error)

    def run(self, lines: Iterator[str | InputError], as_json: bool) -> int:
        """The exit code."""
        if not self._settings.request.get("raw"):
            self._engine.count_tokens("", **self._settings.request)  # An option that is wrong is so for every line.
        places = self._settings.loading.get("max_concurrent", LOADING["max_concurrent"].default)
        jobs: queue.Queue[_Job | BaseException | None] = queue.Queue(_AHEAD * places)
        # On a thread of its own, so that answers are written while the input is silent.
        threading.Thread(target=self._feed, args=(lines, jobs), daemon=True).start()
        failed = False
        with progress_bar() as bar:
            task = bar.add_task("Answered", total=None)
            while job := jobs.get():
                if isinstance(job, BaseException):
                    raise job
                outcome = _finished(job.work)
                failed |= isinstance(outcome, Error)
                if sys.stdout.isatty():
                    bar.stop()
                self._write(job.label, outcome, as_json)
                bar.advance(task)
                bar.start() if sys.stdout.isatty() else None
        return int(failed)

    def _write(self, label: dict[str, Any], outcome: Reply | Error, as_json: bool) -> None:
        if isinstance(outcome, Error):
            fields, text, remarks = (
                {"error": str(outcome)},
                f"error: {outcome}",
                ([str(outcome)] if not sys.stdout.isatty() else []),
            )
        else:
            fields, text = asdict(outcome), outcome.text
            remarks = [*outcome.notices, *filter(None, [why_cut(outcome, self._engine.info.max_context)])]
        print(json.dumps(label | fields) if as_json else printable(text.strip("\n")).replace("\n", "\\n"), flush=True)
        for remark in remarks:
            say(f"Line {label['line']}: {remark}", "yellow")


def _finished(work: Stream | Error) -> Reply | Error:
    try:
        return work if isinstance(work, Error) else next(event.reply for event in work if isinstance(event, Done))
    except Error as error:
        return error
