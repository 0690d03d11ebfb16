"""What the scripts here share: their flags, their two sampling settings, and timing arms in turn."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from minicpm_edge.api.engine import open_session
from minicpm_edge.benchmark.arms import Arm, ReplyTiming, Task, in_rotating_order
from minicpm_edge.benchmark.machine import describe_machine
from minicpm_edge.benchmark.prompt_files import read_prompts
from minicpm_edge.benchmark.statistics import estimate
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.benchmark.workloads import WARM_UP, BenchmarkPrompt, built_in
from minicpm_edge.cli.console import LoadDisplay, progress_bar
from minicpm_edge.cli.flags import Decorated
from minicpm_edge.files.saving import write_atomically
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.session import LocalSession

Timings = dict[str, list[ReplyTiming]]
SAMPLINGS = {"greedy": Sampling(), "sampled": Sampling(temperature=1.0, top_p=0.95)}


def pair_flags(command: Decorated) -> Decorated:
    for flag in (
        click.option("--max-tokens", type=click.IntRange(2), default=128, show_default=True),
        click.option("--every", type=click.IntRange(1), default=1, help="Take every Nth prompt."),
        click.option("--prompts", type=click.Path(path_type=Path), help="Plain lines or JSON Lines."),
        click.option("--precision", type=click.Choice(["native", "float32"])),
        click.option("--draft", default="auto", show_default=True),
        click.option("--model", default="8bit", show_default=True),
    ):
        command = flag(command)
    return command


sampling_flag = click.option(
    "--sampling", "samplings", type=click.Choice(list(SAMPLINGS)), multiple=True, default=list(SAMPLINGS)
)
out_flag = click.option("--out", type=click.Path(path_type=Path), help="Also save the figures as JSON.")


def load_session(model: str, draft: str, precision: Any) -> LocalSession:
    with closing(LoadDisplay()) as display:
        session = open_session({"model": model, "draft": draft, "precision": precision}, display)
    if not session.info.draft:
        raise click.UsageError("There is no draft to measure. Pass --draft.")
    return session


def prompt_ids(session: LocalSession, prompt: BenchmarkPrompt) -> list[int]:
    return session.prompter.template.encode(prompt.messages)


def load_prompts(session: LocalSession, path: Path | None, every: int) -> list[list[int]]:
    return [prompt_ids(session, prompt) for prompt in (read_prompts(path) if path else built_in())[::every]]


def alternate(arms: Mapping[str, Arm], tasks: Sequence[Task], label: str) -> Timings:
    timings: Timings = {name: [] for name in arms}
    with progress_bar() as bar:
        for trial, task in enumerate(bar.track(tasks, description=label)):
            for name, arm in in_rotating_order(arms, trial):
                timings[name].append(arm(task))
    return timings


def warm_up(arms: Mapping[str, Arm], session: LocalSession, sampling: Sampling) -> None:
    """On a prompt that is not measured."""
    prompt = prompt_ids(session, WARM_UP)
    alternate(arms, [Task(prompt, 32, sampling)], "Warming up")


def overall_rate(timings: Sequence[ReplyTiming]) -> float:
    """All tokens after the first ones, over all their time."""
    return sum(len(timing.tokens) - 1 for timing in timings) / sum(timing.decode_seconds for timing in timings)


def compare_rates(ours: Sequence[ReplyTiming], theirs: Sequence[ReplyTiming]) -> list[str]:
    """The ratio overall, and its median by prompt."""
    rates = [(a.tokens_per_second, b.tokens_per_second) for a, b in zip(ours, theirs, strict=True)]
    median = estimate([a / b for a, b in rates if a and b])
    return [f"{overall_rate(ours) / overall_rate(theirs):.2f}x", median.show(2, unit="x") if median else "-"]


def brief(timings: Timings) -> dict[str, list[list[float]]]:
    """For each arm and task: tokens, seconds to the first, and seconds from the first to the last."""
    return {
        name: [[len(t.tokens), round(t.first_token_seconds, 4), round(t.decode_seconds, 4)] for t in series]
        for name, series in timings.items()
    }


def publish(name: str, tables: Sequence[ResultTable], out: Path | None, samples: Any = None) -> None:
    click.echo("\n".join(table.markdown() for table in tables))
    if out:
        result = {"format": f"minicpm-edge-{name}", "version": 1, "machine": describe_machine()}
        result |= {"tables": [asdict(table) for table in tables], "samples": samples}
        write_atomically(out, json.dumps(result) + "\n", mode=0o644)
