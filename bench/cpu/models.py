"""The two pairs that are raced, each as our folders and as llama.cpp's files."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from bench.cpu.script import draft_fill, target_fill
from bench.gguf_files import quantized, write_draft_gguf, write_gguf
from bench.synthetic import draft_values, target_values, write_model
from minicpm_edge.checkpoint.pair import Pair, fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings

GGUF_KINDS = {8: "Q8_0", 4: "Q4_0"}


class Entrant(NamedTuple):
    target: Path
    draft: Path
    source: Path  # what llama.cpp's target is quantized from


def _once(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        click.echo(f"Writing {path.name}", err=True)
        write(partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path


def _demo_pair() -> Pair:
    return fetch_pair("demo", "auto", None, HubSettings(), lambda progress: None)


def demo(work: Path, bits: int) -> Entrant:
    pair = _demo_pair()
    assert pair.draft

    def convert(out: Path) -> None:
        flags = [str(pair.target.folder), str(out), "--bits", str(bits), "--no-report", "--force"]
        subprocess.run(
            [sys.executable, "-m", "minicpm_edge", "convert", *flags, "--no-calibrate"], check=True, stdout=sys.stderr
        )

    return Entrant(_once(work / f"demo-{bits}bit", convert), pair.draft.folder, pair.target.folder)


def _write_shapes(out: Path, bits: int) -> None:
    config = target_values(quantization={"group_size": 64, "bits": bits})
    write_model(out, config, target_fill(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(_demo_pair().target.folder / name, out / name)


def shapes(work: Path, bits: int) -> Entrant:
    """MiniCPM5's, with weights that recite a script, and the demo's tokenizer."""
    config = draft_values(target_values())
    target = _once(work / f"scripted-{bits}bit", lambda out: _write_shapes(out, bits))
    draft = _once(work / "scripted-draft", lambda out: write_model(out, config, draft_fill(config)))
    return Entrant(target, draft, target)


def gguf_pair(entrant: Entrant, bits: int) -> tuple[Path, Path]:
    """The draft has 4 bits, as ours does."""
    target, draft = (entrant.target.with_name(f"{entrant.target.name}{part}.gguf") for part in ("", "-draft"))
    return (
        _once(target, lambda out: write_gguf(entrant.source, out, quantized(GGUF_KINDS[bits]))),
        _once(draft, lambda out: write_draft_gguf(entrant.draft, entrant.source, out, quantized("Q4_0"))),
    )
