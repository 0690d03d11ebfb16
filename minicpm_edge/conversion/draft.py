"""A draft, packed as the loader would pack it. DeepSpec's copies of the target's tables are left out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minicpm_edge.api.engine import Engine
from minicpm_edge.checkpoint.inspection import Packing, inspect
from minicpm_edge.checkpoint.pair import Pair, fetch_pair
from minicpm_edge.checkpoint.shapes import is_matrix
from minicpm_edge.checkpoint.sources import ModelSource
from minicpm_edge.conversion.job import ConversionJob
from minicpm_edge.conversion.origins import Origin
from minicpm_edge.conversion.staging import LICENCES, check_destination, staged, without_quantization
from minicpm_edge.conversion.writing import PackingPlan, plain_matrices, planned_bytes, quantization_of, write_weights
from minicpm_edge.errors import InputError
from minicpm_edge.kernels.matrix import GROUP_SIZES
from minicpm_edge.options import LOADING, ResolvedOptions
from minicpm_edge.runtime.loading import load_pair

_REPORT_TOKENS = 64


def _plan(origin: Origin, bits: int) -> PackingPlan:
    plan: PackingPlan = {}
    for name, shape in origin.shapes.items():
        if is_matrix(shape):
            module = name.removesuffix(".weight")
            own, fitting = (
                origin.packing_of(module),
                (Packing(s, bits) for s in GROUP_SIZES if bits < 16 and not shape[1] % s),
            )
            plan[module] = own if own and own.bits == bits else next(fitting, None)
    return plan


def _tokens_per_round(pair: Pair, prompts: Sequence[Any], job: ConversionJob, label: str) -> float:
    """With the draft as stored, greedy, and all its tokens verified."""
    with Engine(load_pair(pair, ResolvedOptions(LOADING, {"draft_bits": 16}), lambda step: None)) as engine:
        options: dict[str, Any] = {"temperature": 0, "schedule": "fixed", "max_tokens": _REPORT_TOKENS}
        stats = [engine.generate(prompt, **options).stats for prompt in job.display.track(prompts, label)]
    return round(sum(s.tokens_per_round * s.rounds for s in stats) / max(1, sum(s.rounds for s in stats)), 3)


def convert_draft(job: ConversionJob, source: ModelSource, origin: Origin, prompts: Sequence[Any]) -> dict[str, Any]:
    """Gives the report's figures, which are measured on these prompts."""
    bits = job.bits or 4
    if bits not in (4, 8, 16) or job.group_size or job.head_bits or job.adapter or job.calibrate or job.calibration:
        raise InputError(
            f"{source.name} is a draft. It takes --bits 4, 8 or 16, and no --group-size, --head-bits, --adapter "
            "or calibration."
        )
    pair = fetch_pair(job.target, source.folder, None, job.hub, job.display) if job.target else None
    check_destination(job.out, job.force, [pair.target.folder] if pair else [])
    plan = _plan(origin, bits)
    if any(origin.packing_of(module) not in (None, packing) for module, packing in plan.items()):
        job.tell(f"{source.name} is already quantized. The bf16 source gives a better result.")
    with staged(job.out, job.force, planned_bytes(origin.shapes, plan)) as staging:
        write_weights(origin, plain_matrices(origin, plan, job.display), staging.folder)
        staging.copy(source.folder, LICENCES)
        converted = inspect(
            staging.write_config(without_quantization(origin.values) | quantization_of(plan)), origin.config
        )
        figures: dict[str, Any] = {
            "bytes_before": sum(f.stat().st_size for f in origin.files),
            "bytes_after": converted.nbytes,
        }
        if pair and job.report:
            figures["tokens_per_round_before"] = _tokens_per_round(pair, prompts, job, "Measuring the source")
            figures["tokens_per_round_after"] = _tokens_per_round(
                replace(pair, draft=converted), prompts, job, "Measuring the result"
            )
        staging.write_record(source, {"bits": bits}, figures)
    return figures
