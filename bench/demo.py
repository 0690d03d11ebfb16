"""`make demo`: stream an answer from the demo pair, then time it with and without the draft."""

import click

from bench.common import alternate, load_session, overall_rate, prompt_ids
from minicpm_edge import Engine
from minicpm_edge.cli.console import run_command
from minicpm_edge.cli.render.playback import play
from minicpm_edge.cli.render.views import open_view
from minicpm_edge.measure.arms import DRAFT_OFF, DRAFT_ON, EngineArm, Task
from minicpm_edge.measure.workloads import Prompt

_QUESTION = "Write a Python function that checks whether a number is prime."
_TOKENS = 96


@click.command()
def main() -> None:
    with load_session("demo", "auto", None) as session:
        click.echo(f"\n>>> {_QUESTION}")
        play(Engine(session).stream(_QUESTION, max_tokens=_TOKENS), open_view())
        click.echo("\nTiming the same answer twice each way...")
        arms = {DRAFT_ON: EngineArm(session, "auto"), DRAFT_OFF: EngineArm(session, "off")}
        timings = alternate(arms, [Task(prompt_ids(session, Prompt.of("code", _QUESTION)), _TOKENS)] * 2, "Timing")
    on, off = overall_rate(timings[DRAFT_ON]), overall_rate(timings[DRAFT_OFF])
    same = len({tuple(timing.tokens) for series in timings.values() for timing in series}) == 1
    click.echo(f"With the draft: {on:.1f} tokens/s. Without: {off:.1f}. That is {on / off:.2f}x on this one prompt.")
    click.echo("The text was the same." if same else "The texts parted, which 16-bit rounding allows at a near-tie.")


if __name__ == "__main__":
    run_command(main, "python -m bench.demo")
