"""Answers in the order of the input, while many are being worked on."""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from minicpm_edge import Engine, Error, ModelInfo, Reply, Row, Stream
from minicpm_edge.cli.console import progress_bar, say
from minicpm_edge.cli.render.playback import telling_of_a_wait, why_cut
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import LOADING

# This many jobs are submitted for each slot, so that one long answer does not leave the other slots empty.
_AHEAD = 8
Outcome = Reply | Error | None


@dataclass
class AnswerJob:
    where: str
    label: dict[str, Any]  # what its result carries in JSON
    work: Stream | Error | None  # None for a row whose cell is empty
    row: Row | None = None
    # Whether the answer is a label, a record or a cell. A part of such an answer would be a wrong answer.
    is_a_value: bool = False


def _finished(job: AnswerJob, info: ModelInfo, is_first: bool) -> Outcome:
    if not isinstance(job.work, Stream):
        return job.work
    try:
        # Later jobs wait for our own earlier ones, which is not worth a message.
        for _ in telling_of_a_wait(job.work) if is_first else ():
            pass
        reply = job.work.wait()
    except Error as error:
        return error
    if job.is_a_value and reply.finish_reason in ("length", "cancelled"):
        return Error(why_cut(reply, info) or "The answer was stopped before its end.")
    return reply


def _remarks(outcome: Outcome, info: ModelInfo) -> list[str]:
    if isinstance(outcome, Reply):
        return [*outcome.notices, *filter(None, [why_cut(outcome, info)])]
    return [str(outcome or "Its cell is empty, so it has no answer.")]


def answer_each(
    engine: Engine,
    settings: Settings,
    jobs: Iterator[AnswerJob],
    write: Callable[[AnswerJob, Outcome], None],
    total: int | None,
) -> int:
    """Answers all the jobs, and returns the exit code."""
    if not settings.request.get("raw"):
        engine.count_tokens("", **settings.request)  # A wrong option would fail every line, so it fails here, once.
    places = settings.loading.get("max_concurrent", LOADING["max_concurrent"].default)
    started: queue.Queue[AnswerJob | BaseException | None] = queue.Queue(_AHEAD * places)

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
            outcome = _finished(job, engine.info, is_first=not bar.tasks[0].completed)
            failed |= isinstance(outcome, Error)
            if sys.stdout.isatty():
                bar.stop()
            write(job, outcome)
            sys.stdout.flush()
            for remark in _remarks(outcome, engine.info):
                say(f"{job.where}: {remark}", "yellow")
            bar.advance(task)
            bar.start() if sys.stdout.isatty() else None
    return int(failed)
