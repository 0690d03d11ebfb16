"""python -m convert.draft SOURCE OUT --bits N"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import mlx.core as mx

from convert.common import (
    conversion_flags,
    fetch_source,
    packed_size,
    print_sizes,
    warn_of_requantizing,
    without_quantization,
)
from convert.output import LICENCES, check_destination, staged
from minicpm_edge import Engine
from minicpm_edge.checkpoint.configs import draft_config
from minicpm_edge.checkpoint.inspection import Checkpoint, inspect
from minicpm_edge.checkpoint.pair import Pair, fetch_pair
from minicpm_edge.checkpoint.shapes import is_matrix
from minicpm_edge.checkpoint.sources import DRAFT_FILES, HubSettings
from minicpm_edge.checkpoint.weights import Weights
from minicpm_edge.cli.console import LoadDisplay, progress_bar, run_command
from minicpm_edge.measure.workloads import built_in
from minicpm_edge.models.config import DraftConfig
from minicpm_edge.models.matrix import Matrix
from minicpm_edge.options import LOADING, Settled
from minicpm_edge.runtime.loading import load_pair

_REPORT_TOKENS = 64


def write_weights(stored: Checkpoint[DraftConfig], bits: int, folder: Path) -> dict[str, Any]:
    """Pack as the loader does, and give the config's `quantization`. DeepSpec's copies of the tables are left out."""
    weights = Weights(stored)
    arrays: dict[str, mx.array] = {}
    quantization: dict[str, Any] = {"group_size": 64, "bits": bits, "mode": "affine"}
    with progress_bar() as bar:
        for name, shape in bar.track(stored.shapes.items(), description="Converting"):
            module = name.removesuffix(".weight")
            matrix = weights.matrix(module) if is_matrix(shape) else Matrix(weights.array(name))
            if is_matrix(shape) and matrix.bits != bits:
                matrix = Matrix(matrix.dense()) if bits == 16 else matrix.packed(bits)
            if matrix.dtype == mx.float32:
                matrix = matrix.astype(mx.bfloat16)
            if matrix.scales is not None and matrix.group_size != 64:
                quantization[module] = {"group_size": matrix.group_size, "bits": bits}
            mx.eval(matrix.arrays)
            arrays |= dict(zip((name, f"{module}.scales", f"{module}.biases"), matrix.arrays, strict=False))
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, metadata={"format": "mlx"})
    return {} if bits == 16 else {"quantization": quantization}


def tokens_per_round(pair: Pair, label: str) -> float:
    """With the draft as stored, greedy, and all its tokens verified."""
    with (
        Engine(load_pair(pair, Settled(LOADING, {"draft_bits": 16}), lambda step: None)) as engine,
        progress_bar() as bar,
    ):
        stats = [
            engine.generate(prompt.messages, temperature=0, schedule="fixed", max_tokens=_REPORT_TOKENS).stats
            for prompt in bar.track(built_in(), description=label)
        ]
    return round(sum(s.tokens_per_round * s.rounds for s in stats) / max(1, sum(s.rounds for s in stats)), 3)


@click.command()
@conversion_flags
@click.option("--bits", type=click.Choice([4, 8, 16]), default=4, show_default=True)
@click.option("--target", help="The draft's target, to report tokens a round before and after.")
def main(
    source: str, out: Path, bits: int, target: str | None, revision: str | None, force: bool, report: bool
) -> None:
    """Convert the DSpark draft at SOURCE, a hub id or a folder, into the folder OUT."""
    check_destination(out, force, [Path(source)])
    found, stored = fetch_source(source, revision, DRAFT_FILES, draft_config)
    with closing(LoadDisplay()) as display:
        pair = fetch_pair(target, stored.folder, None, HubSettings(), display) if target else None
    check_destination(out, force, [stored.folder, *stored.shards, *([pair.target.folder] if pair else [])])
    if stored.packing and stored.bits != bits:
        warn_of_requantizing(stored)
    with staged(out, force, packed_size(stored.shapes, lambda name: bits, 64)) as staging:
        quantization = write_weights(stored, bits, staging.folder)
        staging.copy(stored.folder, LICENCES)
        converted = inspect(
            staging.write_config(without_quantization(stored.file.values) | quantization), stored.config
        )
        figures: dict[str, Any] = {"bytes_before": stored.nbytes, "bytes_after": converted.nbytes}
        if pair and report:
            figures["tokens_per_round_before"] = tokens_per_round(pair, "Measuring the source")
            figures["tokens_per_round_after"] = tokens_per_round(replace(pair, draft=converted), "Measuring the result")
        staging.write_record(found, {"bits": bits}, figures)
    print_sizes(out, figures)
    if pair and report:
        before, after = figures["tokens_per_round_before"], figures["tokens_per_round_after"]
        click.echo(f"Tokens a round: {before:.2f} -> {after:.2f}")


if __name__ == "__main__":
    run_command(main, "python -m convert.draft")
