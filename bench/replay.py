"""python -m bench.replay RECORDING: the planner against each cost curve, beside other policies."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean

import click

from bench.common import out_flag, publish
from bench.record import FORMAT, VERSION
from bench.release import RELEASE
from bench.simulation.machine import Machine, machines
from bench.simulation.play import play
from bench.simulation.policies import PEER, RELEASED, FixedLength, ReleasedScheduler
from bench.simulation.replies import Recording, strong_replies
from minicpm_edge import InputError
from minicpm_edge.cli.console import run_command
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.files import read_json
from minicpm_edge.measure.benchmark.tables import Table

_CONTEXTS, _LENGTHS = (512, 4096, 16384), (1, 2, 3, 5, 7)
_LEVERS = {
    "trees": Tuning(branches=1),
    "copies": Tuning(copies=False),
    "copies in trees": Tuning(grafts=False),
    "unread chains": Tuning(unread=False),
    "calibration": Tuning(calibrate=False),
    "pausing": Tuning(pause=False),
}
# Keyed by the draft, then the sampling.
Replies = dict[tuple[str, str], list[Recording]]


def _spread(ratios: list[float]) -> str:
    return f"{mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else "-"


def _alone(replies: Replies) -> Table:
    rows = []
    for ((draft, sampling), found), context in product(replies.items(), _CONTEXTS):
        ratios: list[list[float]] = [[], [], [], [], []]
        for machine in machines():
            ours = play(Planner(), found, machine, context=context)
            plain, *fixed = (play(FixedLength(k), found, machine, context=context) for k in (0, *_LENGTHS))
            peer = min(play(FixedLength(k, copies=True), found, machine, PEER[sampling], context) for k in _LENGTHS)
            others = [plain, min(fixed), play(ReleasedScheduler(), found, machine, RELEASED, context), peer]
            for column, seconds in zip(ratios, others + [peer] * (machine.weights == "4bit"), strict=False):
                column.append(seconds / ours)
        rows.append([draft, sampling, str(context), *map(_spread, ratios)])
    header = [
        "draft",
        "sampling",
        "context",
        "plain",
        "best fixed length",
        RELEASE,
        "mlx-dspark",
        "the same, at 4 bits",
    ]
    return Table("Simulated: one request, over other policies; mean and range over the curves", header, rows)


def together(found: list[Recording], machine: Machine, concurrency: int) -> tuple[float, float]:
    """The planner's speed over plain batching's, and over its own with one request at a time."""
    ours = play(Planner(), found, machine, concurrency=concurrency)
    return play(FixedLength(0), found, machine, concurrency=concurrency) / ours, play(Planner(), found, machine) / ours


def _together(replies: Replies) -> Table:
    rows = []
    for (names, found), concurrency in product(replies.items(), (2, 4, 8)):
        ratios = zip(*(together(found, machine, concurrency) for machine in machines()), strict=True)
        rows.append([*names, str(concurrency), *(_spread(list(column)) for column in ratios)])
    header = ["draft", "sampling", "requests", "plain batching", "one at a time"]
    return Table("Simulated: several requests, over other policies", header, rows)


def _levers(replies: Replies) -> Table:
    def worth(found: list[Recording]) -> Iterator[str]:
        whole = [play(Planner(), found, machine) for machine in machines()]
        for tuning in _LEVERS.values():
            yield _spread([play(Planner(tuning), found, m) / ours for m, ours in zip(machines(), whole, strict=True)])
        for scale in (0.5, 2):
            scaled = [replace(machine, draft_scale=scale) for machine in machines()]
            yield _spread([play(FixedLength(0), found, m) / play(Planner(), found, m) for m in scaled])

    names = [*_LEVERS, "over plain, at half the draft's cost", "at twice"]
    rows = [list(row) for row in zip(names, *map(worth, replies.values()), strict=True)]
    return Table("Simulated: what a lever is worth", ["lever", *map(", ".join, replies)], rows)


_TABLES: dict[str, Callable[[Replies], Table]] = {"alone": _alone, "together": _together, "levers": _levers}


@click.command()
@click.argument("recording", type=click.Path(path_type=Path))
@click.option("--table", "wanted", type=click.Choice(list(_TABLES)), multiple=True, default=list(_TABLES))
@out_flag
def main(recording: Path, wanted: tuple[str, ...], out: Path | None) -> None:
    """Replay RECORDING, made by `python -m bench.record`, and a made-up strong draft."""
    saved = read_json(recording, "Make one with `python -m bench.record`.")
    if not isinstance(saved, dict) or (saved.get("format"), saved.get("version")) != (FORMAT, VERSION):
        raise InputError(f"{recording} is not a version {VERSION} recording. Make one with `python -m bench.record`.")
    replies = {("recorded", name): list(map(Recording.read, found)) for name, found in saved["replies"].items()}
    replies |= {("strong", name): strong_replies(name) for name in saved["replies"]}
    publish("replay", [_TABLES[name](replies) for name in wanted], out)


if __name__ == "__main__":
    run_command(main, "python -m bench.replay")
