"""python -m convert.target SOURCE OUT --bits N"""

import contextlib
import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
from mlx.utils import tree_flatten

from convert.common import (
    conversion_flags,
    fetch_source,
    packed_size,
    print_sizes,
    warn_of_requantizing,
    without_quantization,
)
from convert.fidelity import compare
from convert.output import LICENCES, Staging, check_destination, staged
from minicpm_edge import InputError
from minicpm_edge.checkpoint.configs import target_config
from minicpm_edge.checkpoint.formats.safetensors import INDEX, read_headers
from minicpm_edge.checkpoint.inspection import Checkpoint, inspect
from minicpm_edge.checkpoint.memory import check_weights_fit, physical_memory
from minicpm_edge.checkpoint.shapes import is_matrix
from minicpm_edge.checkpoint.sources import TARGET_FILES, Wanted
from minicpm_edge.cli.console import progress_bar, run_command, say
from minicpm_edge.files import read_model_text
from minicpm_edge.measure.baseline import config_for_mlx_lm, load_in_mlx_lm
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.runtime.prompter import Prompter

_TEXT_FILES = ("tokenizer.json", *TARGET_FILES.optional, *TARGET_FILES.rare)
_WANTED = Wanted(TARGET_FILES.required, (*TARGET_FILES.optional, *LICENCES), TARGET_FILES.rare)
_TABLES = ("model.embed_tokens", "lm_head")


@dataclass(frozen=True)
class Quantization:
    bits: int
    group_size: int
    head_bits: int

    def bits_of(self, name: str) -> int:
        return self.head_bits if name.removesuffix(".weight") in _TABLES else self.bits


def _settings(
    stored: Checkpoint[TargetConfig], bits: int, group_size: int | None, head_bits: int | None
) -> Quantization:
    settings = Quantization(bits, group_size or 64, head_bits or bits)
    if settings.head_bits < bits:
        raise InputError(f"--head-bits {head_bits} is below --bits {bits}. The head needs at least as many.")
    for name, shape in stored.shapes.items():
        if is_matrix(shape) and settings.bits_of(name) < 16 and shape[1] % settings.group_size:
            raise InputError(
                f"{name} is {shape[1]} wide, which a group size of {settings.group_size} does not divide. "
                "Choose another --group-size."
            )
    return settings


def _already_as_asked(
    stored: Checkpoint[TargetConfig], bits: int, group_size: int | None, head_bits: int | None
) -> bool:
    if not stored.packing:
        return bits == 16 and all(header.dtype != "F32" for header in read_headers(stored.shards).values())
    table = stored.packing.get(_TABLES[0])
    same_groups = all(group_size in (None, packing.group_size) for packing in stored.packing.values())
    return stored.bits == bits and same_groups and head_bits in (None, table.bits if table else 16)


def _copy_weights(stored: Checkpoint[TargetConfig], staging: Staging) -> dict[str, Any]:
    with progress_bar() as bar:
        for shard in bar.track(stored.shards, description="Copying"):
            staging.copy(stored.folder, [shard.name])
    staging.copy(stored.folder, [INDEX])
    return config_for_mlx_lm(stored)


def _convert_weights(stored: Checkpoint[TargetConfig], settings: Quantization, staging: Staging) -> dict[str, Any]:
    from mlx_lm.utils import dequantize_model, quantize_model, save_model

    model, config = load_in_mlx_lm(stored), without_quantization(config_for_mlx_lm(stored))
    if stored.packing:
        model = dequantize_model(model)
    if model.model.embed_tokens.weight.dtype == mx.float32:
        model.set_dtype(mx.bfloat16)
        config |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}

    def packing_of(module: str, _: object) -> bool | dict[str, int]:
        bits = settings.bits_of(module)
        return bits == settings.bits or (bits < 16 and {"group_size": settings.group_size, "bits": bits})

    if settings.bits < 16:
        with contextlib.redirect_stdout(io.StringIO()):
            model, config = quantize_model(
                model, config, settings.group_size, settings.bits, quant_predicate=packing_of
            )
    with progress_bar() as bar:
        # One at a time, so that each source tensor is freed before the next is read.
        for _, array in bar.track(list(tree_flatten(model.parameters())), description="Converting"):
            mx.eval(array)
            mx.clear_cache()
    try:
        save_model(staging.folder, model, donate_model=True)
    except RuntimeError as cause:
        raise InputError(f"Cannot write the weights ({cause}). Check the free disk space.") from None
    return config


@click.command()
@conversion_flags
@click.option("--bits", type=click.Choice([4, 5, 6, 8, 16]), default=4, show_default=True)
@click.option("--group-size", type=click.Choice([32, 64, 128]), help="Weights that share a scale.  [default: 64]")
@click.option("--head-bits", type=click.Choice([4, 5, 6, 8, 16]), help="More bits for the head and the embedding.")
def main(
    source: str,
    out: Path,
    bits: int,
    group_size: int | None,
    head_bits: int | None,
    revision: str | None,
    force: bool,
    report: bool,
) -> None:
    """Convert the Hugging Face checkpoint at SOURCE, a hub id or a folder, into an MLX target in the folder OUT."""
    check_destination(out, force, [Path(source)])
    found, stored = fetch_source(source, revision, _WANTED, target_config)
    check_destination(out, force, [stored.folder, *stored.shards])
    tokenizer = Prompter(stored, found.name, stored.config.max_position_embeddings).tokenizer
    settings = (
        None
        if _already_as_asked(stored, bits, group_size, head_bits)
        else _settings(stored, bits, group_size, head_bits)
    )
    size = packed_size(stored.shapes, settings.bits_of, settings.group_size) if settings else stored.nbytes
    if settings:
        check_weights_fit(f"Converting {found.name}", size, physical_memory())
        if stored.packing:
            warn_of_requantizing(stored)
    else:
        say(f"{found.name} is already at {bits} bits, so it is checked and copied.")
    with staged(out, force, size) as staging:
        config = _convert_weights(stored, settings, staging) if settings else _copy_weights(stored, staging)
        mx.clear_cache()
        staging.copy(stored.folder, LICENCES)
        for name in filter(lambda name: (stored.folder / name).exists(), _TEXT_FILES):
            # As plain UTF-8, which is all that mlx-lm reads.
            (staging.folder / name).write_text(read_model_text(stored.folder / name), encoding="utf-8")
        converted = inspect(staging.write_config(config), stored.config)
        figures: dict[str, Any] = {"bytes_before": stored.nbytes, "bytes_after": converted.nbytes}
        if report:
            figures["texts"] = compare(stored, converted, tokenizer)
        staging.write_record(found, asdict(settings) if settings else {"bits": bits, "copied": True}, figures)
    print_sizes(out, figures)
    for name, text in figures.get("texts", {}).items():
        click.echo(
            f"{name}: KL divergence {text['kl_divergence']:.4f}, "
            f"top-1 agreement {text['top1_agreement']:.1%}, over {text['tokens']} tokens"
        )


if __name__ == "__main__":
    run_command(main, "python -m convert.target")
