"""minicpm-edge convert"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from minicpm_edge import InputError, ModelError
from minicpm_edge.cli.console import LoadDisplay, printable
from minicpm_edge.cli.flags import complete_path, flags
from minicpm_edge.cli.settings import Settings
from minicpm_edge.files.sizes import human_size
from minicpm_edge.options import SOURCE

_BITS = click.Choice([2, 3, 4, 5, 6, 8, 16])


def _report(out: Path, figures: dict[str, Any], flag: str) -> Iterator[str]:
    yield f"Wrote {out}\nSize: {human_size(figures['bytes_before'])} -> {human_size(figures['bytes_after'])}"
    if "calibration" in figures:
        yield f"Calibrated on {figures['calibration']['tokens']:,} tokens"
    for name, text in figures.get("texts", {}).items():
        agreement = f"top-1 agreement {text['top1_agreement']:.1%}, over {text['tokens']} tokens"
        yield f"{name}: KL divergence {text['kl_divergence']:.4f}, {agreement}"
    if "tokens_per_round_before" in figures:
        yield f"Tokens a round: {figures['tokens_per_round_before']:.2f} -> {figures['tokens_per_round_after']:.2f}"
    again = Counter((re.sub(r".*\.", "", module), kind) for module, kind in figures.get("quantized_again", {}).items())
    if again:
        listed = ", ".join(f"{count} {name} ({kind})" for (name, kind), count in again.items())
        yield f"Quantized again: {listed}. conversion.json names each."
    yield f"Run it with: minicpm-edge {flag} {shlex.quote(str(out if out.is_absolute() else f'./{out}'))}"


def converter(only: str | None = None) -> click.Command:
    """`only` is `target` or `draft`, for a command that takes nothing else."""

    @click.command("convert")
    @click.argument("source", shell_complete=complete_path)
    @click.argument("out", type=click.Path(path_type=Path))
    @click.option("--bits", type=_BITS, help="Default: 4; with --adapter, or from GGUF, AWQ or GPTQ, the source's own.")
    @click.option("--group-size", type=click.Choice([32, 64, 128]), help="Weights that share a scale. Default: 64.")
    @click.option("--head-bits", type=_BITS, help="More bits for the head and the embedding.")
    @click.option(
        "--calibrate/--no-calibrate", default=None, help="Round to suit real text. Default: at 4 bits or fewer."
    )
    @click.option(
        "--calibration", type=click.Path(path_type=Path), help="Calibrate on this text, or on chats in JSON Lines."
    )
    @click.option("--adapter", shell_complete=complete_path, help="Merge this LoRA adapter in.")
    @click.option("--target", help="For a draft: its target, to report tokens a round before and after.")
    @click.option("--force", is_flag=True, help="Replace OUT if it is an earlier conversion.")
    @click.option("--report/--no-report", default=True, help="Measure what the conversion cost.")
    @flags(SOURCE, without=("model", "draft", "adapter"))
    def convert(cache_dir: str | None, offline: bool | None, **given: Any) -> None:
        """Convert a model or a draft into the folder OUT.

        SOURCE is a folder, a hub id, a GGUF file, ollama:NAME, or a hub id and a quantization, as in owner/repo:Q4_K_M.
        """
        from minicpm_edge.benchmark.workloads import built_in
        from minicpm_edge.conversion.draft import convert_draft
        from minicpm_edge.conversion.job import ConversionJob
        from minicpm_edge.conversion.origins import find
        from minicpm_edge.conversion.staging import check_destination
        from minicpm_edge.conversion.target import convert_target
        from minicpm_edge.models.config import DraftConfig

        hub = Settings({"cache_dir": cache_dir, "offline": offline}).hub()
        with closing(LoadDisplay()) as display:
            job = ConversionJob(**given, display=display, hub=hub.telling(display))
            check_destination(job.out, job.force, [Path(job.source), *filter(None, [job.calibration])])
            source, origin = find(job)
            check_destination(job.out, job.force, origin.files)
            kind = "draft" if isinstance(origin.config, DraftConfig) else "target"
            if only not in (None, kind):
                raise ModelError(f"{job.source} is a {kind}, not a {only}. `minicpm-edge convert` takes either.")
            if kind == "draft":
                figures = convert_draft(job, source, origin, [prompt.messages for prompt in built_in()])
            elif job.target:
                raise InputError(f"--target is for a draft, and {job.source} is a model. Leave it out.")
            else:
                figures = convert_target(job, source, origin)
        click.echo(printable("\n".join(_report(job.out, figures, "--draft" if kind == "draft" else "--model"))))

    return convert


convert = converter()
