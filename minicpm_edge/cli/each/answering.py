"""Answers in the order of the input, while many are being worked on."""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from minicpm_edge import Engine, Error, Reply, Row, Stream
from minicpm_edge.cli.console import progress_bar, say
from minicpm_edge.cli.render.playback import why_cut
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import LOADING

# Jobs that are asked ahead, for each that can run, so that one long answer does not leave the other places empty.
_AHEAD = 8
Outcome = Reply | Error | None


@dataclass
class Job:
    where: str
    label: dict[str, Any]  # what its result carries in JSON
    work: Stream | Error | None  # None for a row whose cell is empty
    row: Row | None = None


def _finished(work: Stream | Error | None) -> Outcome:
    try:
        return work.wait() if isinstance(work, Stream) else work
    except Error as error:
        return error


def _remarks(outcome: Outcome, max_context: int) -> list[str]:
    if isinstance(outcome, Reply):
        return [*outcome.notices, *filter(None, [why_cut(outcome, max_context)])]
    return [str(outcome or "Its cell is empty, so it has no answer.")]


def answer_each(
    engine: Engine, settings: Settings, jobs: Iterator[Job], write: Callable[[Job, Outcome], None], total: int | None
) -> int:
    """The exit code."""
    if not settings.request.get("raw"):
        engine.count_tokens("", **settings.request)  # An option that is wrong is so for every line.
    places = settings.loading.get("max_concurrent", LOADING["max_concurrent"].default)
    started: queue.Queue[Job | BaseException | None] = queue.Queue(_AHEAD * places)

    def feed() -> None:
        try:
            for job in jobs:
                started.put(job)
            started.put(None)
        except BaseException as error:
            started.put(error)

    # On a thread of its own, so that answers are written while the input is silent.
    threading.Thread(target=feed, daemon=True).start()
    failed = False
    with progress_bar() as bar:
        task = bar.add_task("Answered", total=total)
        while job := started.get():
            if isinstance(job, BaseException):
                raise job
            outcome = _finished(job.work)
            failed |= isinstance(outcome, Error)
            if sys.stdout.isatty():
                bar.stop()
            write(job, outcome)
            sys.stdout.flush()
            for remark in _remarks(outcome, engine.info.max_context):
                say(f"{job.where}: {remark}", "yellow")
            bar.advance(task)
            bar.start() if sys.stdout.isatty() else None
    return int(failed)
