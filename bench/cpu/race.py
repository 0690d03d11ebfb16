"""Us and llama.cpp on the same cores, with the same weights at the same width."""

import math
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import click

from bench.common import SAMPLINGS, load_prompts, load_session, out_flag, prompt_ids, publish
from bench.cpu import models
from bench.cpu.heats import Heat, Track, drafting_flags, prefill, recited, tokens
from bench.cpu.limits import measure_limits
from bench.cpu.speculation import SCRIPT, speculation_heats
from minicpm_edge.benchmark import llama_cpp
from minicpm_edge.benchmark.arms import DRAFT_ON, Task
from minicpm_edge.benchmark.footprint import measure_footprint
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.benchmark.workloads import WARM_UP, filler
from minicpm_edge.runtime.session import LocalSession

_PLAIN = {"plain": ["-fa", "on"], "no flash attention": ["-fa", "off"]}
_LOOKUP = {
    f"prompt lookup after {match}": [
        *("--spec-type", "ngram-simple"),
        *("--spec-ngram-simple-size-n", str(match), "--spec-ngram-simple-size-m", str(copied)),
    ]
    for match, copied in ((3, 7), (12, 48))
}


def _tasks(session: LocalSession, max_tokens: int) -> list[Task]:
    prompts = [prompt_ids(session, WARM_UP), *load_prompts(session, None, 1)]
    return [Task(prompt, max_tokens, seed=seed) for seed, prompt in enumerate(prompts)]


def _reading(session: LocalSession, *lengths: int) -> list[Task]:
    text = session.prompter.tokenizer.encode(filler(max(lengths)))
    return [Task(text[:length], 1) for length in lengths]


def _race_demo(track: Track, draft: Path) -> list[Heat]:
    tasks, settings, heats = (
        _tasks(track.session, 96),
        _PLAIN | _LOOKUP | drafting_flags(draft, 1) | drafting_flags(draft, 3),
        [],
    )
    for name, sampling in SAMPLINGS.items():
        sampled = [replace(task, sampling=sampling) for task in tasks]
        heats.append(track.alone(f"{name}, tokens/s", tokens, sampled, ["auto", "off", "fixed"], settings))
    reading, groups = _reading(track.session, *[512] * 4), [tasks[:4], tasks[1:5], tasks[5:9], tasks[7:11]]
    return [
        *heats,
        track.alone("prefill of 512, tokens/s", prefill, reading, ["auto"], _PLAIN),
        track.together("four at once, tokens/s", groups, ["auto", "off"], _PLAIN | _LOOKUP | drafting_flags(draft, 1)),
    ]


def _race_shapes(track: Track, draft: Path) -> list[Heat]:
    tasks = [Task([*SCRIPT[first:][:32]], 12) for first in range(4)]
    groups = [[Task([*SCRIPT[64 * n :][:16]], count) for n in range(4)] for count in (2, 24, 24)]
    return [
        track.alone("plain decoding, tokens/s", recited, tasks, ["off"], _PLAIN),
        track.alone("prefill of 128, tokens/s", prefill, _reading(track.session, 16, 128, 128, 128), ["auto"], _PLAIN),
        track.together("four at once, draft off, tokens/s", groups, ["off"], _PLAIN),
        # They take most of the race's time, so they run only at the default width.
        *(speculation_heats(track, draft) if track.session.pair.target.bits == 8 else ()),
    ]


def _resources(track: Track, plain: Heat, reading: Heat) -> ResultTable:
    target, limits = track.session.pair.target, measure_limits()
    table = target.config.vocab_size * target.config.hidden_size
    # A step looks up one row of the embedding, and a prompt needs the head for one row.
    read = plain.rate * target.nbytes * (1 - table / target.parameters)
    layers = target.parameters - 2 * table
    # Nor does it need more than the keys and values of the last layer.
    products = reading.rate * layers * (1 - 1 / target.config.num_hidden_layers)
    footprint = measure_footprint(track.session, DRAFT_ON, None, Task([0] * 8, 8))
    file = track.gguf.stat().st_size if track.gguf else math.nan
    rows = {
        "a plain step's bytes a second, and the memory's": (read, limits.bytes),
        "a prefill's multiply-adds a second, and the peak": (products, limits.multiply_adds),
        "the process's peak bytes with the draft, and llama.cpp's file": (footprint["peak_resident_bytes"], file),
    }
    cells = [[what, f"{a / 1e9:.2f}", f"{b / 1e9:.2f}", f"{a / b:.2f}x"] for what, (a, b) in rows.items()]
    return ResultTable(
        "Against the limits, in billions",
        ["what", "ours", "against", "ratio"],
        cells,
        f"Loading took {footprint['load_seconds']:.1f} s.",
    )


@click.command()
@click.option("--pair", type=click.Choice(["demo", "shapes"]), default="demo", show_default=True)
@click.option("--bits", type=click.Choice([8, 4]), default=8, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=1, show_default=True)
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="A folder to keep the models in.")
@out_flag
def race(pair: str, bits: int, repeats: int, keep: Path | None, out: Path | None) -> None:
    """Race llama.cpp on this CPU."""
    with tempfile.TemporaryDirectory() as scratch:
        (work := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        entrant = (models.demo if pair == "demo" else models.shapes)(work, bits)
        gguf, draft = None, Path()
        note = f"llama.cpp is left out, as {llama_cpp.PROGRAM} is not on the PATH. docs/cpu.md says how to build it."
        if shutil.which(llama_cpp.PROGRAM):
            gguf, draft = models.gguf_pair(entrant, bits)
            llama_cpp.check_installed(gguf, draft)
            note = f"llama.cpp runs {models.GGUF_KINDS[bits]}, and uses {llama_cpp.instructions()}."
        click.echo(note, err=True)
        with load_session(str(entrant.target), str(entrant.draft), None) as session:
            track = Track(session, gguf, repeats)
            heats = (_race_demo if pair == "demo" else _race_shapes)(track, draft)
            lead = ["its rate", "ours over it", "median by task"]
            tables = [
                ResultTable(
                    f"{pair} at {bits} bits, kernels: {session.kernels.name}",
                    ["what", "ours", "llama.cpp at its best", *lead],
                    [heat.against_the_best() for heat in heats],
                    note,
                ),
                ResultTable(
                    "Every other arm", ["what", "arm", *lead], [row for heat in heats for row in heat.against_each()]
                ),
                *([_resources(track, *heats[:2])] if pair == "shapes" else []),
            ]
    publish("race", tables, out, [asdict(heat) for heat in heats])
