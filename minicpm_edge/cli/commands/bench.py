"""minicpm-edge bench"""

import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from minicpm_edge import InputError
from minicpm_edge.cli.console import printable
from minicpm_edge.cli.flags import complete_path, flags
from minicpm_edge.cli.help import HelpfulCommand
from minicpm_edge.options import LOADING

if TYPE_CHECKING:
    from minicpm_edge.benchmark.results import Result

_FILE = click.Path(dir_okay=False, path_type=Path)
_DETAILED = ("footprint", "extraction", "passes")  # These have only tables that --details shows.
_PARTS = ("depths", "decoding", "quality", "concurrency", "threads", *_DETAILED)


def _depths(context: click.Context, flag: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    if value is None:
        return None
    parts = [re.fullmatch(r"(\d+)(k?)", part.strip().lower()) for part in value.split(",")]
    depths = tuple(int(part[1]) * (1024 if part[2] else 1) if part else 0 for part in parts)
    if min(depths) < 64:
        raise click.BadParameter("give token counts of 64 or more, such as 512,4k,16k.")
    return depths


def _counts(context: click.Context, flag: click.Parameter, value: str | None) -> tuple[int, ...]:
    if value and not re.fullmatch(r"[1-9]\d?(, ?[1-9]\d?)*", value):
        raise click.BadParameter("give numbers from 1 to 99, such as 1,2,4,8.")
    return tuple(map(int, value.split(","))) if value else ()


def _report(
    results: Sequence["Result"], form: str, details: bool, as_json: bool, out: Path | None, picture: Path | None
) -> None:
    from minicpm_edge.benchmark import plot, report
    from minicpm_edge.benchmark import results as files
    from minicpm_edge.cli.render.reports import show_report

    stream = sys.stderr if as_json else sys.stdout
    # Each output is tried even if another fails. A disk may be full, and a reader of stdout may hang up.
    with ExitStack() as outputs:
        if form == "csv":
            outputs.callback(lambda: click.echo(printable(report.as_csv(results, details)), stream, nl=False))
        else:
            outputs.callback(lambda: show_report(report.report(results, details), form == "markdown", stream))
        if as_json:
            outputs.callback(click.echo, files.as_json(results))
        if picture:
            outputs.callback(plot.plot, results, picture)
        if out:
            files.RESULT_FILE.write(out, files.as_json(results) + "\n")


def _report_saved(files: Sequence[Path], compare: bool, form: str, details: bool, *outputs: Any) -> None:
    from minicpm_edge.benchmark.report import comparison
    from minicpm_edge.benchmark.results import read_results
    from minicpm_edge.cli.render.reports import show_report

    names, results = zip(*((file.name, result) for file in files for result in read_results(file)), strict=True)
    try:
        if compare and form != "csv":
            show_report(comparison(results, names), form == "markdown", sys.stdout)
        else:
            _report(results, form, details or compare, *outputs)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as cause:
        named = " or ".join(map(str, files))
        raise InputError(f"{named} is damaged ({cause!r}). Pass a file saved from `minicpm-edge bench`.") from None


@click.command(
    cls=HelpfulCommand,
    examples=[
        "minicpm-edge bench --quick",
        "minicpm-edge bench --model 8bit --model 4bit --out mine.json",
        "minicpm-edge bench --compare mine.json theirs.json",
    ],
    common=["models", "quick", "depths", "prompts", "questions", "concurrency", "details", "out", "show", "compare"],
)
@click.argument("more", nargs=-1, type=_FILE, metavar="[RESULTS]...")
@click.option(
    "--model",
    "-m",
    "models",
    multiple=True,
    metavar="NAME",
    shell_complete=complete_path,
    help="The model to measure. Repeat it to measure several.",
)
@click.option(
    "--cool-down",
    type=click.FloatRange(0, 3600),
    default=30,
    metavar="SECONDS",
    show_default=True,
    help="The pause between models.",
)
@click.option("--quick", is_flag=True, help="Run a few short prompts, once each.")
@click.option(
    "--prompts", type=_FILE, help="Time your own prompts: lines, CSV, or JSON Lines with prompt, turns or messages."
)
@click.option(
    "--questions", type=_FILE, help="Count right answers to these: CSV or JSON Lines with question and answer."
)
@click.option("--think", is_flag=True, help="Reason before answering --questions.")
@click.option(
    "--answer-tokens",
    type=click.IntRange(1),
    default=4096,
    show_default=True,
    help="An answer that reaches this many tokens counts as wrong.",
)
@click.option("--max-tokens", type=click.IntRange(2), help="Tokens in a timed reply.  [default: 96]")
@click.option("--repeats", type=click.IntRange(1), help="Runs of each prompt.  [default: 2]")
@click.option("--depths", callback=_depths, help="Prompt lengths, such as 512,4k,16k.  [default: 512,2k]")
@click.option("--concurrency", callback=_counts, help="Numbers of requests to run at once, such as 1,2,4,8.")
@click.option("--threads", callback=_counts, help="Numbers of CPU threads to compare, such as 2,4,8.")
@click.option(
    "--sustained",
    type=click.FloatRange(0, 1440),
    default=0.0,
    metavar="MINUTES",
    help="Also measure speed over this time.",
)
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run just this part. May be repeated.")
@click.option("--gguf", type=_FILE, help="The same model as a GGUF, to measure llama.cpp too.")
@click.option("--gguf-draft", type=_FILE, help="Its DSpark draft as a GGUF, to add llama.cpp with that draft.")
@click.option("--details", is_flag=True, help="Show every table, and how the draft fared.")
@click.option("--json", "as_json", is_flag=True, help="Print the result, with its raw samples; tables go to stderr.")
@click.option("--markdown", "form", flag_value="markdown", help="Print the tables as Markdown.")
@click.option("--csv", "form", flag_value="csv", help="Print the tables' rows as CSV, each with its conditions.")
@click.option("--out", type=_FILE, help="Also save the result as JSON.")
@click.option("--plot", "picture", type=_FILE, help="Draw the result into a PNG, SVG or PDF file.")
@click.option("--show", type=_FILE, help="Run nothing: report a saved result.")
@click.option("--compare", type=_FILE, multiple=True, metavar="A B ...", help="Run nothing: compare saved results.")
@flags(LOADING, without=("model", "prompt_cache", "prompt_cache_bytes"))
def bench(
    more: tuple[Path, ...],
    compare: tuple[Path, ...],
    show: Path | None,
    form: str,
    details: bool,
    as_json: bool,
    out: Path | None,
    picture: Path | None,
    **asked: Any,
) -> int:
    """Measure speed, memory and quality on this machine, beside mlx-lm."""
    from minicpm_edge.benchmark import plot, results
    from minicpm_edge.cli.measuring import measure

    if more and not compare:
        raise click.UsageError(f"{more[0]} follows no flag. Use --compare A B, --show FILE, or --model for each model.")
    if out:
        results.RESULT_FILE.check(out)
    if picture:
        plot.check_can_plot(picture)
    if saved := [*compare, *more] or [*filter(None, [show])]:
        _report_saved(saved, bool(compare), form, details, as_json, out, picture)
        return 0
    if "threads" in asked["only"] and not asked["threads"]:
        raise click.UsageError("--only threads needs the numbers to compare. Add them, as in --threads 2,4,8.")
    details |= not set(_DETAILED).isdisjoint(asked["only"])
    asked["only"] = asked["only"] or _PARTS
    measured, code = measure(**asked)
    if measured:
        _report(measured, form, details, as_json, out, picture)
    return code
