"""A target from any format, with its text files, and perhaps with an adapter merged in."""

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from minicpm_edge.checkpoint.adapters import read_adapter
from minicpm_edge.checkpoint.configs import ConfigFile, config_for_mlx_lm, generation_defaults
from minicpm_edge.checkpoint.inspection import Packing, inspect
from minicpm_edge.checkpoint.safetensors import INDEX
from minicpm_edge.checkpoint.shapes import is_matrix
from minicpm_edge.checkpoint.sources import ADAPTER_FILES, TEXT_FILES, ModelSource, locate
from minicpm_edge.conversion.calibration import samples
from minicpm_edge.conversion.calibration.layers import LayerCalibrator
from minicpm_edge.conversion.fidelity import compare
from minicpm_edge.conversion.job import ConversionJob
from minicpm_edge.conversion.origins import Merged, Origin, OwnFormat, fetched
from minicpm_edge.conversion.staging import LICENCES, check_destination, staged, without_quantization
from minicpm_edge.conversion.writing import (
    TABLES,
    PackingPlan,
    packing_in,
    plain_matrices,
    planned_bytes,
    quantization_of,
    write_weights,
)
from minicpm_edge.errors import InputError, ModelError
from minicpm_edge.files.model_files import read_model_text
from minicpm_edge.text.folder import TextFiles
from minicpm_edge.text.prompt.template import Template
from minicpm_edge.text.tokenizer import Tokenizer

_MOST_CALIBRATED_BITS = 4


def _plan(origin: Origin, job: ConversionJob, own: PackingPlan) -> PackingPlan:
    """The packing that was asked for.

    If none was, or it is what the source already has, the source's own packing is kept.
    """
    widths = Counter(packing.bits for packing in own.values() if packing)
    usual = widths.most_common(1)[0][0] if widths else 16
    bits = job.bits or (4 if isinstance(origin, OwnFormat) and not job.adapter else usual)
    if job.head_bits and job.head_bits < bits:
        raise InputError(f"--head-bits {job.head_bits} is below --bits {bits}. The head needs at least as many.")
    plan: PackingPlan = {}
    for module, packing in own.items():
        wanted = job.head_bits if job.head_bits and module in TABLES else None if bits == usual else bits
        if wanted or (packing and job.group_size):
            wanted = wanted or (packing.bits if packing else 16)
            same = packing.group_size if packing and packing.bits == wanted and bits == usual else 64
            packing = Packing(job.group_size or same, wanted) if wanted < 16 else None
        if packing and (width := origin.shapes[f"{module}.weight"][1]) % packing.group_size:
            raise InputError(
                f"{module}.weight is {width} wide, which a group size of {packing.group_size} does not divide. "
                "Choose another --group-size."
            )
        plan[module] = packing
    return plan


def _text_files(source: ModelSource, origin: Origin) -> dict[str, str]:
    """As plain UTF-8, which is all that mlx-lm reads."""
    beside = (name for name in TEXT_FILES if (source.folder / name).exists())
    return getattr(origin, "text_files", None) or {name: read_model_text(source.folder / name) for name in beside}


def _write_text(folder: Path, source: ModelSource, origin: Origin) -> tuple[Tokenizer, Template]:
    """The result must load, and that is quick to find out."""
    for name, text in _text_files(source, origin).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    try:
        files = TextFiles(folder)
        template = Template(files, tokenizer := files.tokenizer(origin.config.vocab_size))
        generation_defaults(ConfigFile(folder / "config.json", origin.values))
    except ModelError as error:
        raise ModelError(str(error).replace(str(folder), source.name)) from None
    return tokenizer, template


def _config(origin: Origin, plan: PackingPlan) -> dict[str, Any]:
    values = without_quantization(config_for_mlx_lm(origin.values, origin.config)) | quantization_of(plan)
    return values | {
        key: str(origin.dtype).removeprefix("mlx.core.") for key in ("dtype", "torch_dtype") if key in values
    }


def _calibrates(job: ConversionJob, bits: int, is_rounded_anew: bool) -> bool:
    if job.calibration and job.calibrate is False:
        raise InputError("--calibration gives text to calibrate on, and --no-calibrate forbids that. Leave out one.")
    if not (job.calibrate or job.calibration):
        return job.calibrate is None and bits <= _MOST_CALIBRATED_BITS and is_rounded_anew
    if bits == 16 or not is_rounded_anew:
        raise InputError(
            f"{job.source} is not quantized again at {bits} bits, so there is nothing to calibrate. "
            "Pass fewer --bits, or convert the unquantized model."
        )
    return True


def _at_8_bits(plan: PackingPlan) -> PackingPlan:
    return {module: packing and packing._replace(bits=8) for module, packing in plan.items()}


def _own_writing(origin: Origin, plan: PackingPlan, text_folder: Path, job: ConversionJob) -> list[list[int]]:
    """The model's own replies to our prompts. A temporary 8-bit copy writes them, which needs half the memory."""
    copy, plan = Path(shutil.copytree(text_folder, text_folder / "8-bit")), _at_8_bits(plan)
    write_weights(origin, plain_matrices(origin, plan, job.display, "Making an 8-bit copy"), copy)
    (copy / "config.json").write_text(json.dumps(_config(origin, plan)))
    written = samples.written_by(copy, job.display)
    shutil.rmtree(copy)
    return written


def _quantized_again(origin: Origin, plan: PackingPlan, calibrated: bool) -> list[str]:
    """The modules whose own codes could not be kept."""
    quantized = (module for module, packing in plan.items() if packing and origin.type_of(module))
    return [module for module in quantized if calibrated or packing_in(next(origin.pieces(module))) != plan[module]]


def convert_target(job: ConversionJob, source: ModelSource, stored: Origin) -> dict[str, Any]:
    """Gives the report's figures."""
    origin, merged, adapter = stored, {}, None
    if job.adapter:
        folder = fetched(locate(job.adapter, ADAPTER_FILES, job.hub), job).folder
        adapter = read_adapter(folder, stored.shapes, source.name)
        check_destination(job.out, job.force, [adapter.file])
        origin, merged = Merged(stored, adapter), {"adapter": folder.resolve().name}
    modules = [name.removesuffix(".weight") for name, shape in origin.shapes.items() if is_matrix(shape)]
    own = {module: origin.packing_of(module) for module in modules}
    plan, checkpoint = _plan(stored, job, own), stored.checkpoint if isinstance(stored, OwnFormat) else None
    copied = bool(checkpoint and not adapter and checkpoint.value_bytes == 2 and plan == own)
    in_layers = [module for module in modules if module not in TABLES]
    usual, head = Counter(map(plan.get, in_layers)).most_common(1)[0][0], plan[TABLES[0]]
    bits = usual.bits if usual else 16
    settings = {"bits": bits, "group_size": usual.group_size if usual else 64, "head_bits": head.bits if head else 16}
    calibrates = _calibrates(job, bits, bool(merged) or any(plan[module] != own[module] for module in in_layers))
    passages = samples.read_passages(job.calibration) if job.calibration else []
    if copied:
        job.tell(f"{source.name} is already at {bits} bits, so it is checked and copied.")
    elif any(own.values()) and plan != own:
        job.tell(f"{source.name} is already quantized. The bf16 source gives a better result.")
    with staged(job.out, job.force, planned_bytes(origin.shapes, _at_8_bits(plan) if calibrates else plan)) as staging:
        tokenizer, template = _write_text(staging.folder, source, stored)
        figures: dict[str, Any] = {"bytes_before": sum(file.stat().st_size for file in origin.files)}
        if copied:
            staging.copy(source.folder, job.display.track([*(file.name for file in origin.files), INDEX], "Copying"))
        elif calibrates:
            job.tell("Calibrating takes a while, and gives better answers. --no-calibrate rounds plainly.")
            text = samples.sampled(passages, tokenizer, template)
            if (tokens := sum(map(len, text))) < samples.LEAST_TOKENS:
                if job.calibration:
                    job.tell(f"{job.calibration} has only {tokens:,} tokens, so the model adds text of its own.")
                text += _own_writing(origin, plan, staging.folder, job)
            figures["calibration"] = {"file": job.calibration and job.calibration.name, "tokens": sum(map(len, text))}
            write_weights(origin, LayerCalibrator(origin, plan, text).matrices(job.display), staging.folder)
        else:
            write_weights(origin, plain_matrices(origin, plan, job.display), staging.folder)
        if again := [] if copied else _quantized_again(origin, plan, calibrates):
            figures["quantized_again"] = {module: origin.type_of(module) for module in again}
        if not hasattr(stored, "text_files") or source.revision:
            staging.copy(source.folder, LICENCES)
        converted = inspect(staging.write_config(_config(origin, plan)), origin.config)
        figures["bytes_after"] = converted.nbytes
        if job.report and checkpoint:
            figures["texts"] = compare(checkpoint, converted, tokenizer, job.display, adapter)
        staging.write_record(source, {"bits": bits, "copied": True} if copied else settings | merged, figures)
    return figures
