"""The planner against each cost curve, beside other policies."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean

import click

from bench.common import out_flag, publish
from bench.simulation.machine import PEER, Machine, machines
from bench.simulation.policies import FixedLength, planner_without
from bench.simulation.record import FORMAT, VERSION
from bench.simulation.replies import Recording, made_up, middling_replies, strong_replies
from bench.simulation.runner import play
from minicpm_edge import InputError
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.files.text import read_json

_CONTEXTS, _LENGTHS = (512, 16384), (1, 2, 3, 5, 7)
_PARTS = ("prompt lookup", "calibration", "backoff")
# Keyed by the draft, then the sampling.
Replies = dict[tuple[str, str], list[Recording]]


def _spread(ratios: list[float]) -> str:
    return f"{mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _alone(replies: Replies) -> ResultTable:
    rows = []
    for ((draft, sampling), found), context in product(replies.items(), _CONTEXTS):
        over_plain, over_fixed, over_peer = list[float](), list[float](), list[float]()
        for machine in machines():
            ours = play(Planner(), found, machine, context=context)
            plain, *fixed = (
                play(FixedLength(k), found, machine, context=context, lookup=False) for k in (0, *_LENGTHS)
            )
            over_plain.append(plain / ours)
            over_fixed.append(min(fixed) / ours)
            if machine.weights == "4bit":
                peers = (play(FixedLength(k, lookup=True), found, machine, PEER[sampling], context) for k in _LENGTHS)
                over_peer.append(min(peers) / ours)
        rows.append([draft, sampling, str(context), *map(_spread, (over_plain, over_fixed, over_peer))])
    header = ["draft", "sampling", "context", "plain", "best fixed length", "mlx-dspark, at 4 bits"]
    return ResultTable("Simulated: one request, over other policies; mean and range over the curves", header, rows)


def together(found: list[Recording], machine: Machine, slots: int) -> tuple[float, float]:
    """The planner's speed over plain batching's, and over its own with one request at a time."""
    ours = play(Planner(), found, machine, slots=slots)
    plain = play(FixedLength(0), found, machine, slots=slots, lookup=False)
    return plain / ours, play(Planner(), found, machine) / ours


def _together(replies: Replies) -> ResultTable:
    rows = []
    for (names, found), slots in product(replies.items(), (2, 4, 8)):
        ratios = zip(*(together(found, machine, slots) for machine in machines()), strict=True)
        rows.append([*names, str(slots), *(_spread(list(column)) for column in ratios)])
    header = ["draft", "sampling", "requests", "plain batching", "one at a time"]
    return ResultTable("Simulated: several requests, over other policies", header, rows)


def _levers(replies: Replies) -> ResultTable:
    def worth(found: list[Recording]) -> Iterator[str]:
        whole = {machine: play(Planner(), found, machine) for machine in machines()}
        for part in _PARTS:
            looks_up = part != "prompt lookup"
            yield _spread([play(planner_without(part), found, m, lookup=looks_up) / ours for m, ours in whole.items()])
        for scale in (0.5, 2):
            scaled = [replace(machine, draft_scale=scale) for machine in machines()]
            yield _spread([play(FixedLength(0), found, m, lookup=False) / play(Planner(), found, m) for m in scaled])

    wrong, plain = [made_up(seed, 3, honest_from=1000) for seed in range(4)], FixedLength(0)
    with_it, without = (
        _spread([play(plain, wrong, m, slots=4, lookup=False) / play(new(), wrong, m, slots=4) for m in machines()])
        for new in (Planner, partial(planner_without, "calibration"))
    )
    note = f"Four requests whose draft is sure and wrong: {with_it} over plain batching, and uncalibrated {without}."
    names = [*_PARTS, "over plain, at half the draft's cost", "at twice"]
    rows = [list(row) for row in zip(names, *map(worth, replies.values()), strict=True)]
    return ResultTable("Simulated: what a lever is worth", ["lever", *map(", ".join, replies)], rows, note)


_TABLES: dict[str, Callable[[Replies], ResultTable]] = {"alone": _alone, "together": _together, "levers": _levers}


@click.command()
@click.argument("recording", type=click.Path(path_type=Path))
@click.option("--table", "wanted", type=click.Choice(list(_TABLES)), multiple=True, default=list(_TABLES))
@out_flag
def replay(recording: Path, wanted: tuple[str, ...], out: Path | None) -> None:
    """Play RECORDING, and made-up strong and middling drafts, against the cost curves of Apple chips."""
    advice = "Make one with `python -m bench record`."
    saved = read_json(recording, advice)
    if not isinstance(saved, dict) or (saved.get("format"), saved.get("version")) != (FORMAT, VERSION):
        raise InputError(f"{recording} is not a version {VERSION} recording. {advice}")
    replies = {("recorded", name): list(map(Recording.read, found)) for name, found in saved["replies"].items()}
    replies |= {("strong", name): strong_replies(name) for name in saved["replies"]}
    replies["middling", "greedy"] = middling_replies()
    publish("replay", [_TABLES[name](replies) for name in wanted], out)
