"""`make demo`: stream an answer from the demo pair, then time it with and without the draft."""

import click

from bench.common import alternate, load_session, overall_rate, prompt_ids
from minicpm_edge import Engine
from minicpm_edge.benchmark.arms import DRAFT_OFF, DRAFT_ON, EngineArm, Task
from minicpm_edge.benchmark.together import EngineBatchArm
from minicpm_edge.benchmark.workloads import BenchmarkPrompt, built_in
from minicpm_edge.cli.render.playback import Playback
from minicpm_edge.cli.render.views import open_view

_QUESTION = "Write a Python function that checks whether a number is prime."
_TOKENS = 96


@click.command()
@click.option("--model", default="demo", show_default=True)
@click.option("--precision", type=click.Choice(["native", "float32"]))
def demo(model: str, precision: str | None) -> None:
    """Stream an answer, then time it with and without the draft."""
    with load_session(model, "auto", precision) as session:
        click.echo(f"\n>>> {_QUESTION}")
        Playback(open_view).play(Engine(session).stream(_QUESTION, max_tokens=_TOKENS))
        click.echo("\nTiming the same answer twice each way...")
        arms = {DRAFT_ON: EngineArm(session, "auto"), DRAFT_OFF: EngineArm(session, "off")}
        timings = alternate(
            arms, [Task(prompt_ids(session, BenchmarkPrompt.of("code", _QUESTION)), _TOKENS)] * 2, "Timing"
        )
        click.echo("Asking four questions in turn, and then all at once...")
        four = [prompt_ids(session, prompt) for prompt in built_in()[:4]]
        in_rotating_order, at_once = (
            EngineBatchArm(session, at_once=both)(four, _TOKENS // 2) for both in (False, True)
        )
    on, off = overall_rate(timings[DRAFT_ON]), overall_rate(timings[DRAFT_OFF])
    same = len({tuple(timing.tokens) for series in timings.values() for timing in series}) == 1
    click.echo(f"Kernels: {session.kernels.name}.")
    click.echo(f"With the draft: {on:.1f} tokens/s. Without: {off:.1f}. That is {on / off:.2f}x on this one prompt.")
    click.echo("The text was the same." if same else "The texts parted, which 16-bit rounding allows at a near-tie.")
    click.echo(f"Four questions in turn: {in_rotating_order.seconds:.1f} s. All at once: {at_once.seconds:.1f} s.")
    waits = [max(timing.first_token_at) for timing in (in_rotating_order, at_once)]
    click.echo(f"The last of them began to be answered after {waits[0]:.1f} s, and after {waits[1]:.1f} s.")
