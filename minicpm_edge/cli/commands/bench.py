"""minicpm-edge bench"""

import json
import re
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from minicpm_edge import Error, InputError
from minicpm_edge.cli.console import console, printable, progress_bar, say
from minicpm_edge.cli.flags import flags
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import LOADING

if TYPE_CHECKING:
    from minicpm_edge.benchmark.results import Result
    from minicpm_edge.benchmark.run import Benchmark
    from minicpm_edge.benchmark.tables import Table

_FILE = click.Path(dir_okay=False, path_type=Path)
_PARTS = ("footprint", "decoding", "depths", "extraction", "concurrency", "passes")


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
        raise click.BadParameter("give numbers of requests from 1 to 99, such as 1,2,4,8.")
    return tuple(map(int, value.split(","))) if value else ()


def _show(heading: str, tables: list["Table"], markdown: bool, stream: TextIO) -> None:
    from rich import box
    from rich.table import Table as RichTable

    from minicpm_edge.benchmark.tables import literal

    if markdown:
        click.echo(
            printable("\n".join([literal(heading) + "\n", *(table.markdown() for table in tables)])), file=stream
        )
        return
    screen = console(stream)
    if not screen.is_terminal:
        screen.width = 140
    screen.print(printable(heading))
    for table in tables:
        drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in table.header:
            drawn.add_column(name, overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(printable, row))
        screen.print(f"\n{table.title}", style="bold")
        screen.print(drawn)
        if table.note:
            screen.print(printable(table.note), style="dim")


def _run(benchmark: "Benchmark") -> int:
    """The exit code. Whatever stops a run, what it measured is kept."""
    steps = list(benchmark.steps())
    try:
        with progress_bar() as bar:
            task = bar.add_task("", total=len(steps))
            for label, step in steps:
                bar.update(task, description=label)
                step()
                bar.advance(task)
    except KeyboardInterrupt:
        return 130
    except Error as error:
        say(f"Error: {error}", "red")
        return 1
    benchmark.result.complete = True
    return 0


def _report(result: "Result", as_json: bool, markdown: bool, out: Path | None, picture: Path | None) -> None:
    from minicpm_edge.benchmark.plot import plot
    from minicpm_edge.benchmark.results import RESULT_FILE
    from minicpm_edge.benchmark.speculation_tables import speculation_tables
    from minicpm_edge.benchmark.speed_tables import heading, speed_tables

    saved, tables = json.dumps(result.to_json()), speed_tables(result) + speculation_tables(result)
    # Each is tried whatever becomes of the others: a disk may be full, and a reader of stdout may hang up.
    with ExitStack() as outputs:
        outputs.callback(_show, heading(result), tables, markdown, sys.stderr if as_json else sys.stdout)
        if as_json:
            outputs.callback(click.echo, saved)
        if picture:
            outputs.callback(plot, result, picture)
        if out:
            RESULT_FILE.write(out, saved + "\n")


@click.command()
@click.option("--quick", is_flag=True, help="A few short prompts, once each.")
@click.option("--prompts", type=_FILE, help="Plain lines, or JSON Lines with prompt, turns or messages.")
@click.option("--max-tokens", type=click.IntRange(2), help="Tokens in a reply.  [default: 96]")
@click.option("--repeats", type=click.IntRange(1), help="Runs of each prompt.  [default: 2]")
@click.option("--depths", callback=_depths, help="Context lengths to sweep, such as 512,4k,16k.  [default: 512]")
@click.option("--concurrency", callback=_counts, help="Numbers of requests to run at once, such as 1,2,4,8.")
@click.option(
    "--sustained", type=click.FloatRange(0, 1440), default=0.0, metavar="MINUTES", help="Then show speed over time."
)
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run just this part. May be repeated.")
@click.option("--gguf", type=_FILE, help="The same model as a GGUF, to add llama.cpp as an arm.")
@click.option("--gguf-draft", type=_FILE, help="Its DSpark draft as a GGUF, to add llama.cpp with that draft.")
@click.option("--json", "as_json", is_flag=True, help="Print the result, with its raw samples; tables go to stderr.")
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option("--out", type=_FILE, help="Also save the result as JSON.")
@click.option("--plot", "picture", type=_FILE, help="Draw the result into a PNG, SVG or PDF file.")
@click.option("--show", type=_FILE, help="Run nothing: report a saved result.")
@click.option("--compare", type=_FILE, nargs=2, help="Run nothing: compare two saved results.")
@flags(LOADING, without=("prompt_cache", "prompt_cache_bytes"))
def bench(
    quick: bool,
    prompts: Path | None,
    max_tokens: int | None,
    repeats: int | None,
    depths: tuple[int, ...] | None,
    concurrency: tuple[int, ...],
    sustained: float,
    only: tuple[str, ...],
    gguf: Path | None,
    gguf_draft: Path | None,
    as_json: bool,
    markdown: bool,
    out: Path | None,
    picture: Path | None,
    show: Path | None,
    compare: tuple[Path, Path] | None,
    **given: Any,
) -> int:
    """Measure the draft on, the draft off and mlx-lm on this machine."""
    from minicpm_edge.benchmark import llama_cpp, plot, prompt_files, results, speed_tables, workloads
    from minicpm_edge.benchmark.run import Benchmark, BenchmarkPlan

    if out:
        results.RESULT_FILE.check(out)
    if picture:
        plot.check_can_plot(picture)
    try:
        if compare:
            _show("", [speed_tables.comparison(*map(results.read_result, compare))], markdown, sys.stdout)
            return 0
        if show:
            _report(results.read_result(show), as_json, markdown, out, picture)
            return 0
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as cause:
        named = show or " or ".join(map(str, compare or ()))
        raise InputError(f"{named} is damaged ({cause!r}). Pass a file saved from `minicpm-edge bench`.") from None
    if gguf or gguf_draft:
        llama_cpp.check_installed(gguf, gguf_draft)
    chosen = prompt_files.read_prompts(prompts) if prompts else workloads.built_in()
    settings = Settings(given)
    settings.loading.setdefault("max_concurrent", max([8, *concurrency]))
    plan = BenchmarkPlan(
        max_tokens=max_tokens or (48 if quick else 96),
        repeats=repeats or (1 if quick else 2),
        depths=depths or ((128,) if quick else (512,)),
        concurrency=concurrency,
        parts=only or _PARTS,
        extractions=2 if quick else 12,
        sustained_minutes=sustained,
        draft_bits=settings.loading.get("draft_bits"),
    )
    with settings.open_session() as session:
        running = Benchmark(session, chosen[:3] if quick else chosen, plan, gguf, gguf_draft)
        with closing(running):
            code = _run(running)
        _report(running.result, as_json, markdown, out, picture)
    return code
