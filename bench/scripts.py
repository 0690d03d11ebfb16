"""What the prompt cache and `run --each` do for the time to the answer."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import click

from bench.common import load_session, out_flag, publish
from minicpm_edge.benchmark.arms import in_rotating_order
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.benchmark.workloads import filler

_RUN = [sys.executable, "-m", "minicpm_edge", "run"]
_DOCUMENT, _LINES = 2000, 32
TableRows = list[list[str]]


def _run(home: Path, *arguments: object, lines: str = "") -> tuple[float, str]:
    environment, began = os.environ | {"MINICPM_EDGE_HOME": str(home)}, perf_counter()
    done = subprocess.run(
        [*_RUN, *map(str, arguments)], input=lines, env=environment, capture_output=True, text=True, check=True
    )
    return perf_counter() - began, done.stdout


def _disk(model: str, scratch: Path) -> TableRows:
    with load_session(model, "auto", None) as session:
        tokenizer = session.prompter.tokenizer
        (scratch / "log.txt").write_text(tokenizer.decode(tokenizer.encode(filler(_DOCUMENT))[:_DOCUMENT]))
    flags = ["--model", model, "--json", "--temperature", 0, "--max-tokens", 8, "--file", scratch / "log.txt"]
    arms = {"on": ["Who kept this log?"], "off": ["What was sold?", "--no-prompt-cache"]}
    costs, gains, same = [], [], True
    for trial in range(2):
        first = {name: _run(scratch / str(trial), *flags, *asked) for name, asked in in_rotating_order(arms, trial)}
        cold, warm = json.loads(first["off"][1]), json.loads(_run(scratch / str(trial), *flags, arms["off"][0])[1])
        costs.append(first["on"][0] / first["off"][0])
        gains.append(cold["stats"]["first_token_seconds"] / warm["stats"]["first_token_seconds"])
        same &= cold["tokens"] == warm["tokens"]
    return [
        ["first token in a second process, sooner by", f"{_spread(gains)}, {'the same' if same else 'OTHER'} tokens"],
        ["the first run, launch to exit, over the same with no cache", _spread(costs)],
    ]


def _spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _each(model: str, scratch: Path) -> TableRows:
    flags, lines = ["--model", model, "--max-tokens", 4], [f"What is {n} plus {n + 3}?" for n in range(_LINES)]
    before, loop = (
        _run(scratch, *flags, "--each", lines="\n".join(lines))[0],
        sum(_run(scratch, *flags, line)[0] for line in lines),
    )
    each = (before + _run(scratch, *flags, "--each", lines="\n".join(lines))[0]) / 2
    return [
        [f"--each on {_LINES} short lines, over a shell loop", f"{loop / each:.1f}x ({each:.1f} s against {loop:.1f})"]
    ]


_CASES: dict[str, Callable[[str, Path], TableRows]] = {"disk": _disk, "each": _each}


@click.command()
@click.option("--model", default="8bit", show_default=True)
@click.option("--case", "wanted", type=click.Choice(list(_CASES)), multiple=True, default=list(_CASES))
@out_flag
def scripts(model: str, wanted: tuple[str, ...], out: Path | None) -> None:
    """Time the prompt cache across processes, and run --each."""
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for case in wanted for row in _CASES[case](model, Path(scratch))]
    publish("scripts", [ResultTable("The time to the answer", ["what", "figure"], rows)], out)
