"""Runs the benchmark on each model in turn, behind a progress bar."""

import sys
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from minicpm_edge import Error
from minicpm_edge.benchmark import llama_cpp, prompt_files, workloads
from minicpm_edge.benchmark.builds import downloaded_builds, fidelity
from minicpm_edge.benchmark.questions import read_questions
from minicpm_edge.benchmark.results import Result
from minicpm_edge.benchmark.run import Benchmark, BenchmarkPlan
from minicpm_edge.cli.console import LoadDisplay, progress_bar, say
from minicpm_edge.cli.settings import Settings
from minicpm_edge.runtime.session import LocalSession


def _named(path: Path, items: Sequence[object]) -> str:
    """A label with a checksum, which shows whether two results used the same prompts or questions."""
    return f"{len(items):,} of {path.name} ({zlib.crc32(repr(items).encode()):08x})"


def _run(benchmark: Benchmark) -> None:
    steps = list(benchmark.steps())
    with closing(benchmark), progress_bar() as bar:
        task = bar.add_task("", total=len(steps))
        for label, step in steps:
            bar.update(task, description=label)
            step()
            bar.advance(task)


def _run_each(
    models: Sequence[Settings], start: Callable[[LocalSession], Benchmark], quality: bool, cool_down: float
) -> tuple[list[Result], int]:
    """Returns the results and the exit code. Whatever stops a run, what it has measured is kept."""
    # A wrong name fails now, and not after the first model.
    pairs, results = [model.fetch() for model in models], list[Result]()
    try:
        for model, pair in zip(models, pairs, strict=True):
            if results and cool_down:
                say(f"Cooling down for {cool_down:g} s.", dim=True)
                time.sleep(cool_down)
            # A context costs nothing until it is filled.
            model.loading["max_context"] = model.flags.get("max_context", pair.target.config.max_position_embeddings)
            with model.open_session() as session:
                results.append((benchmark := start(session)).result)
                _run(benchmark)
            if quality:
                results[-1].fidelity = fidelity(pair, [*pairs, *downloaded_builds(model.hub())], LoadDisplay())
            results[-1].complete = True
    except KeyboardInterrupt:
        return results, 130
    except Error as error:
        say(f"Error: {error}", "red")
        return results, 1
    return results, 0


def measure(
    models: tuple[str, ...],
    cool_down: float,
    quick: bool,
    prompts: Path | None,
    questions: Path | None,
    think: bool,
    answer_tokens: int,
    max_tokens: int | None,
    repeats: int | None,
    depths: tuple[int, ...] | None,
    concurrency: tuple[int, ...],
    threads: tuple[int, ...],
    sustained: float,
    only: tuple[str, ...],
    gguf: Path | None,
    gguf_draft: Path | None,
    **given: Any,
) -> tuple[list[Result], int]:
    """The results, and the exit code. The arguments are `bench`'s flags."""
    if gguf or gguf_draft:
        llama_cpp.check_installed(gguf, gguf_draft)
    if think and not questions:
        raise click.UsageError("--think applies to --questions. Pass a file of them, or leave it out.")
    chosen = (prompt_files.read_prompts(prompts) if prompts else workloads.built_in())[: 3 if quick else None]
    asked = read_questions(questions)[: 10 if quick else None] if questions else []
    settings = [Settings(given | {"model": model}) for model in models or [None]]
    for model in settings:
        model.loading.setdefault("max_concurrent", max([8, *concurrency]))
        # The cache is in a temporary folder, and must hold the longest prompt.
        model.loading["prompt_cache_bytes"] = sys.maxsize
    manner = f", {'with' if think else 'without'} thinking, in up to {answer_tokens:,} tokens"
    plan = BenchmarkPlan(
        max_tokens=max_tokens or (48 if quick else 96),
        repeats=repeats or (1 if quick else 2),
        depths=depths or ((128, 512) if quick else (512, 2048)),
        concurrency=concurrency,
        threads=threads,
        parts=only,
        extractions=2 if quick else 12,
        sustained_minutes=sustained,
        draft_bits=settings[0].loading.get("draft_bits"),
        prompts=_named(prompts, chosen) if prompts else f"{len(chosen)} built in",
        questions=_named(questions, asked) + manner if questions else None,
        think=think,
        answer_tokens=answer_tokens,
        quick=quick,
    )
    return _run_each(
        settings,
        lambda session: Benchmark(session, chosen, asked, plan, gguf, gguf_draft),
        "quality" in plan.parts,
        cool_down,
    )
