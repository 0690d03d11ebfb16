"""python -m bench.replay RECORDING: the scheduler against each cost curve, beside fixed lengths and an oracle."""

from pathlib import Path
from statistics import mean

import click

from bench.common import out_flag, publish
from bench.record import FORMAT, VERSION
from bench.simulation import FixedLength, Machine, Recording, machines, oracle, play
from minicpm_edge import InputError
from minicpm_edge.cli.console import run_command
from minicpm_edge.decoding.planning.costs import Costs
from minicpm_edge.decoding.planning.scheduler import Scheduler
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.files import read_json
from minicpm_edge.measure.benchmark.tables import Table

_LENGTHS = range(1, 8)
_DRAFT_COSTS = {"half": 0.5, "as charged": 1.0, "twice": 2.0}
_LEVERS = {
    "trees": Tuning(branches=1),
    "copies": Tuning(copies=False),
    "calibration": Tuning(calibrate=False),
    "pausing": Tuning(pause=False),
}


def scheduled_seconds(recordings: list[Recording], machine: Machine, tuning: Tuning) -> float:
    """The scheduler starts out knowing nothing of the machine."""
    scheduler = Scheduler(Costs(), "tree", tuning)
    return play(scheduler, recordings, machine, trees=tuning.branches > 1, copies=tuning.copies)


def speedups(recordings: list[Recording], machine: Machine) -> dict[str, float]:
    """Each policy's speed, as a multiple of plain decoding's."""
    plain, *fixed = (play(FixedLength(k), recordings, machine, trees=False, copies=False) for k in (0, *_LENGTHS))
    seconds = {f"fixed {length}": taken for length, taken in zip(_LENGTHS, fixed, strict=True)}
    seconds["best fixed"] = min(fixed)
    seconds["scheduler"] = scheduled_seconds(recordings, machine, Tuning())
    seconds["oracle"] = oracle(recordings, machine)
    return {name: plain / taken for name, taken in seconds.items()}


def _tables(replies: dict[str, list[Recording]]) -> list[Table]:
    tables, summary, levers = [], [], {lever: [lever] for lever in _LEVERS}
    for sampling, recordings in replies.items():
        for cost, scale in _DRAFT_COSTS.items():
            results = {machine.name: speedups(recordings, machine) for machine in machines(scale)}
            over_fixed = [result["scheduler"] / result["best fixed"] for result in results.values()]
            over_plain = [result["scheduler"] for result in results.values()]
            figures = (min(over_fixed), mean(over_fixed), min(over_plain), mean(over_plain))
            summary.append([sampling, cost, *(f"{figure:.2f}x" for figure in figures)])
            if scale == 1:
                rows = [[name, *(f"{value:.2f}" for value in result.values())] for name, result in results.items()]
                header = ["curve", *next(iter(results.values()))]
                tables.append(Table(f"Simulated, {sampling}: speed as a multiple of plain decoding", header, rows))
        whole = [scheduled_seconds(recordings, machine, Tuning()) for machine in machines()]
        for lever, tuning in _LEVERS.items():
            without = [scheduled_seconds(recordings, machine, tuning) for machine in machines()]
            worth = [a / b for a, b in zip(without, whole, strict=True)]
            levers[lever].append(f"{mean(worth):.2f}x ({min(worth):.2f} to {max(worth):.2f})")
    header = ["replies", "draft's cost", "worst / best fixed", "mean / best fixed", "worst / plain", "mean / plain"]
    return [
        *tables,
        Table("Simulated: the scheduler over all curves", header, summary),
        Table(
            "Simulated: what a lever is worth, mean and range over the curves",
            ["lever", *replies],
            list(levers.values()),
        ),
    ]


@click.command()
@click.argument("recording", type=click.Path(path_type=Path))
@out_flag
def main(recording: Path, out: Path | None) -> None:
    """Replay RECORDING, made by `python -m bench.record`."""
    saved = read_json(recording, "Make one with `python -m bench.record`.")
    if not isinstance(saved, dict) or (saved.get("format"), saved.get("version")) != (FORMAT, VERSION):
        raise InputError(f"{recording} is not a version {VERSION} recording. Make one with `python -m bench.record`.")
    publish("replay", _tables({name: list(map(Recording, found)) for name, found in saved["replies"].items()}), out)


if __name__ == "__main__":
    run_command(main, "python -m bench.replay")
