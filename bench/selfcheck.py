"""python -m bench.selfcheck: the instrument must find no difference where there is none, and find one put in."""

import time
from pathlib import Path

import click
import mlx.core as mx

from bench.common import SAMPLINGS, alternate, brief, load_prompts, load_session, out_flag, pair_flags, publish, warm_up
from minicpm_edge import Error
from minicpm_edge.cli.console import run_command
from minicpm_edge.measure.arms import EngineArm, Task
from minicpm_edge.measure.benchmark.statistics import Estimate, estimate
from minicpm_edge.measure.benchmark.tables import Table

_DELAY_SHARE = 0.5


def _holds(found: Estimate, expected: float) -> bool:
    return found.low is not None and found.high is not None and found.low <= expected <= found.high


@click.command()
@pair_flags
@out_flag
def main(
    model: str, draft: str, precision: str | None, prompts: Path | None, every: int, max_tokens: int, out: Path | None
) -> None:
    """Run one arm against itself, and against itself with a delay in each round."""
    with load_session(model, draft, precision) as session:
        # Rounds of `fixed` do not follow timings, so all three arms do the same work.
        arms = {name: EngineArm(session, "fixed") for name in ("first", "again", "delayed")}
        warm_up(arms, session, SAMPLINGS["greedy"])
        tasks = [Task(ids, max_tokens) for ids in load_prompts(session, prompts, every)]
        trial = arms["first"](tasks[0])
        delay = _DELAY_SHARE * trial.decode_seconds / max(1, len(trial.rounds))

        def stall() -> None:
            mx.synchronize()  # or the next draft would run during the delay, and hide part of it
            time.sleep(delay)

        arms["delayed"].after_round = stall
        timings = alternate(arms, tasks, "Self-check")
    trials = [trial for trial in zip(*timings.values(), strict=True) if trial[0].rounds]
    same = estimate([again.decode_seconds / first.decode_seconds for first, again, _ in trials])
    added = estimate([(slow.decode_seconds - first.decode_seconds) / len(slow.rounds) for first, _, slow in trials])
    assert same and added
    passed = [_holds(same, 1), _holds(added, delay) and not _holds(added, 0)]
    rows = [
        ["an arm against itself", "1.00", same.show(2), "yes" if passed[0] else "NO"],
        ["a delay in each round, ms", f"{delay * 1000:.1f}", added.show(1, 1000), "yes" if passed[1] else "NO"],
    ]
    publish("selfcheck", [Table("Self-check", ["check", "true", "found [95%]", "holds"], rows)], out, brief(timings))
    if not all(passed):
        raise Error("An interval missed the true value. One run in twenty will; if it does again, quieten the machine.")


if __name__ == "__main__":
    run_command(main, "python -m bench.selfcheck")
