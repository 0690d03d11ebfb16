"""What the service saves a command, and what its socket costs a reply."""

import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from time import perf_counter

import click

from bench.common import out_flag, publish
from minicpm_edge import Engine, Text
from minicpm_edge.benchmark.arms import in_rotating_order
from minicpm_edge.benchmark.statistics import estimate
from minicpm_edge.benchmark.tables import ResultTable, shown
from minicpm_edge.benchmark.workloads import built_in

_COMMAND = [sys.executable, "-m", "minicpm_edge"]


def _runs(home: str, model: str, prompts: list[str], tokens: int) -> float:
    """The seconds from launching them all at once until the last has exited."""
    flags, began = ["run", "--model", model, "--temperature", "0", "--max-tokens", str(tokens)], perf_counter()
    quiet, environment = subprocess.DEVNULL, os.environ | {"MINICPM_EDGE_HOME": home}
    runs = [
        subprocess.Popen([*_COMMAND, *flags, p], env=environment, stdin=quiet, stdout=quiet, stderr=quiet)
        for p in prompts
    ]
    if any([run.wait() for run in runs]):  # noqa: C419  (Each must be waited for.)
        raise click.ClickException("A run failed. Try `minicpm-edge run` by itself.")
    return perf_counter() - began


def _seconds_a_token(engine: Engine, messages: list[dict[str, str]]) -> float:
    """As the caller sees it, from the first text to the end."""
    stream = engine.stream(messages, temperature=0, max_tokens=96)
    first = [perf_counter() for event in stream if isinstance(event, Text)][0]  # noqa: RUF015  (It must be read whole.)
    assert stream.reply
    return (perf_counter() - first) / max(1, len(stream.reply.tokens) - 1)


@click.command()
@click.option("--model", default="8bit", show_default=True)
@out_flag
def service(model: str, out: Path | None) -> None:
    """Compare commands and replies with a warm service, and without."""
    seconds: dict[str, dict[str, list[float]]] = {}

    def note(what: str, arm: str, taken: float) -> None:
        seconds.setdefault(what, {}).setdefault(arm, []).append(taken)

    with tempfile.TemporaryDirectory() as served, tempfile.TemporaryDirectory() as alone:
        os.environ["MINICPM_EDGE_HOME"], homes = served, {"with": served, "without": alone}
        subprocess.run([*_COMMAND, "service", "start", "--model", model], stdout=sys.stderr, check=True)
        try:
            with Engine.connect() as connected, Engine.load(model) as loaded:
                for repeat, (number, prompt) in product(range(8), enumerate(built_in())):
                    for arm, engine in in_rotating_order({"with": connected, "without": loaded}, repeat + number):
                        note("a token of a reply", arm, _seconds_a_token(engine, prompt.messages))
            for trial in range(20):
                for arm, home in in_rotating_order(homes, trial):
                    note("a run of 8 tokens", arm, _runs(home, model, [f"What is {trial} plus 7?"], 8))
            for trial in range(2):
                for arm, home in in_rotating_order(homes, trial):
                    stories = [f"Tell a story of {trial + 2} {kind}." for kind in ("cats", "ships", "kings", "robots")]
                    note("four runs of 64 at once", arm, _runs(home, model, stories, 64))
        finally:
            subprocess.run([*_COMMAND, "service", "stop"], stdout=sys.stderr, check=False)
    rows: list[list[str]] = []
    for what, arms in seconds.items():
        gains = [without / within for within, without in zip(arms["with"], arms["without"], strict=True)]
        rows.append(
            [what, *(shown(estimate(arms[arm]), 1, 1000) for arm in homes), shown(estimate(gains), 2, unit="x")]
        )
    publish("service", [ResultTable(f"The service, {model}", ["ms", "with it", "without", "speed with it"], rows)], out)
