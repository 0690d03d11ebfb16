"""A target from any format, with its text files, and perhaps with an adapter merged in."""

from collections import Counter
from pathlib import Path
from typing import Any

from minicpm_edge.checkpoint.adapters import read_adapter
from minicpm_edge.checkpoint.configs import ConfigFile, config_for_mlx_lm, generation_defaults
from minicpm_edge.checkpoint.inspection import Packing, inspect
from minicpm_edge.checkpoint.safetensors import INDEX
from minicpm_edge.checkpoint.shapes import is_matrix
from minicpm_edge.checkpoint.sources import ADAPTER_FILES, TEXT_FILES, ModelSource, locate
from minicpm_edge.conversion.fidelity import compare
from minicpm_edge.conversion.job import Job
from minicpm_edge.conversion.origins import Origin, OwnFormat, fetched
from minicpm_edge.conversion.staging import LICENCES, check_destination, staged, without_quantization
from minicpm_edge.conversion.writing import PackingPlan, planned_bytes, quantization_of, write_weights
from minicpm_edge.errors import InputError, ModelError
from minicpm_edge.files.model_files import read_model_text
from minicpm_edge.text.folder import TextFiles
from minicpm_edge.text.template import Template
from minicpm_edge.text.tokenizer import Tokenizer

_TABLES = ("model.embed_tokens", "lm_head")


def _plan(origin: Origin, job: Job, own: PackingPlan) -> PackingPlan:
    """What is asked for; and where nothing is, or it is what the source already has, the source's own packing."""
    widths = Counter(packing.bits for packing in own.values() if packing)
    usual = widths.most_common(1)[0][0] if widths else 16
    bits = job.bits or (4 if isinstance(origin, OwnFormat) else usual)
    if job.head_bits and job.head_bits < bits:
        raise InputError(f"--head-bits {job.head_bits} is below --bits {bits}. The head needs at least as many.")
    plan: PackingPlan = {}
    for module, packing in own.items():
        wanted = job.head_bits if job.head_bits and module in _TABLES else None if bits == usual else bits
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


def _checked_text(folder: Path, source: ModelSource, origin: Origin) -> Tokenizer:
    """The result must load, and that is quick to find out."""
    try:
        files = TextFiles(folder)
        Template(files, tokenizer := files.tokenizer(origin.config.vocab_size))
        generation_defaults(ConfigFile(folder / "config.json", origin.values))
    except ModelError as error:
        raise ModelError(str(error).replace(str(folder), source.name)) from None
    return tokenizer


def convert_target(job: Job, source: ModelSource, origin: Origin) -> dict[str, Any]:
    """Gives the report's figures."""
    adapter = None
    if job.adapter:
        adapter = read_adapter(
            fetched(locate(job.adapter, ADAPTER_FILES, job.hub), job).folder, origin.shapes, source.name
        )
        check_destination(job.out, job.force, [adapter.file])
    modules = [name.removesuffix(".weight") for name, shape in origin.shapes.items() if is_matrix(shape)]
    own = {module: origin.packing_of(module) for module in modules}
    plan, checkpoint = _plan(origin, job, own), origin.checkpoint if isinstance(origin, OwnFormat) else None
    copied = bool(checkpoint and checkpoint.value_bytes == 2 and plan == own and not adapter)
    usual = Counter(plan[module] for module in modules if module not in _TABLES).most_common(1)[0][0]
    bits, head = usual.bits if usual else 16, plan[_TABLES[0]]
    if copied:
        job.tell(f"{source.name} is already at {bits} bits, so it is checked and copied.")
    elif any(own.values()) and plan != own:
        job.tell(f"{source.name} is already quantized. The bf16 source gives a better result.")
    with staged(job.out, job.force, planned_bytes(origin.shapes, plan)) as staging:
        for name, text in _text_files(source, origin).items():
            (staging.folder / name).parent.mkdir(exist_ok=True)
            (staging.folder / name).write_text(text, encoding="utf-8")
        tokenizer = _checked_text(staging.folder, source, origin)
        if not hasattr(origin, "text_files") or source.revision:
            staging.copy(source.folder, LICENCES)
        figures: dict[str, Any] = {"bytes_before": sum(file.stat().st_size for file in origin.files)}
        if copied:
            staging.copy(source.folder, job.display.track([*(file.name for file in origin.files), INDEX], "Copying"))
        elif again := write_weights(origin, plan, staging.folder, job, adapter):
            figures["quantized_again"] = {module: origin.type_of(module) for module in again}
        dtype = str(origin.dtype).removeprefix("mlx.core.")
        values = without_quantization(config_for_mlx_lm(origin.values, origin.config)) | quantization_of(plan)
        converted = inspect(
            staging.write_config(values | {k: dtype for k in ("dtype", "torch_dtype") if k in values}), origin.config
        )
        figures["bytes_after"] = converted.nbytes
        if job.report and checkpoint and not adapter:
            figures["texts"] = compare(checkpoint, converted, tokenizer, job.display)
        settings = {
            "bits": bits,
            "group_size": usual.group_size if usual else 64,
            "head_bits": head.bits if head else 16,
        }
        merged = {"adapter": adapter.file.parent.resolve().name} if adapter else {}
        staging.write_record(source, {"bits": bits, "copied": True} if copied else settings | merged, figures)
    return figures
