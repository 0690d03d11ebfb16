"""python -m bench.levers: what each lever is worth, by switching it alone off."""

from collections.abc import Callable
from pathlib import Path

import click
import mlx.core as mx

from bench.common import (
    SAMPLINGS,
    alternate,
    brief,
    compare_rates,
    load_prompts,
    load_session,
    out_flag,
    pair_flags,
    publish,
    sampling_flag,
    warm_up,
)
from bench.lever_parts import time_parts
from minicpm_edge.cli.console import run_command
from minicpm_edge.decoding.loop import Decoder
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.measure.arms import Arm, EngineArm, Task, Timing
from minicpm_edge.measure.benchmark.tables import Table
from minicpm_edge.runtime.threads import MLX_THREAD

_WITHOUT = {
    "copies": Tuning(copies=False),
    "trees": Tuning(branches=1),
    "calibration": Tuning(calibrate=False),
    "pausing": Tuning(pause=False),
    "sharpening": Tuning(sharpness=1.0),
}
_ALL = "nothing"


def _uncompiled(arm: Arm) -> Callable[[Task], Timing]:
    def run(task: Task) -> Timing:
        MLX_THREAD.call(mx.disable_compile)
        try:
            return arm(task)
        finally:
            MLX_THREAD.call(mx.enable_compile)

    return run


@click.command()
@pair_flags
@sampling_flag
@out_flag
def main(
    model: str,
    draft: str,
    precision: str | None,
    prompts: Path | None,
    every: int,
    max_tokens: int,
    samplings: tuple[str, ...],
    out: Path | None,
) -> None:
    """Time `schedule="auto"` against itself with one lever off."""
    tables, samples = [], {}
    with load_session(model, draft, precision) as session:
        for name in samplings:
            tunings = {_ALL: Tuning()} | {k: v for k, v in _WITHOUT.items() if (k, name) != ("sharpening", "greedy")}
            arms: dict[str, Arm] = {
                lever: EngineArm(session, "auto", Decoder(Planner(tuning))) for lever, tuning in tunings.items()
            }
            arms["compiling"] = _uncompiled(EngineArm(session, "auto"))
            warm_up(arms, session, SAMPLINGS[name])
            tasks = [
                Task(ids, max_tokens, SAMPLINGS[name], seed)
                for seed, ids in enumerate(load_prompts(session, prompts, every))
            ]
            timings = alternate(arms, tasks, name)
            rows = [
                [lever, *compare_rates(timings[_ALL], series)] for lever, series in timings.items() if lever != _ALL
            ]
            tables.append(
                Table(
                    f"What a lever is worth, {name}: {len(tasks)} prompts",
                    ["lever", "overall", "median by prompt [95%]"],
                    rows,
                )
            )
            samples[name] = brief(timings)
        tables.append(session.inside(lambda batcher: time_parts(batcher)))
    publish("levers", tables, out, samples)


if __name__ == "__main__":
    run_command(main, "python -m bench.levers")
