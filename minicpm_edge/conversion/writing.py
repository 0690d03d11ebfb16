"""Packs an origin's tensors as planned, and writes them a shard at a time, so that little is ever in memory."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx

from minicpm_edge.checkpoint.inspection import Packing
from minicpm_edge.checkpoint.safetensors import INDEX
from minicpm_edge.checkpoint.shapes import Shapes, is_matrix
from minicpm_edge.conversion.job import ProgressDisplay
from minicpm_edge.conversion.origins import Origin
from minicpm_edge.errors import InputError
from minicpm_edge.kernels.matrix import Matrix, fuse

SHARD_BYTES = 500_000_000
TABLES = ("model.embed_tokens", "lm_head")
# For each matrix, by module; None for 16 bits.
PackingPlan = dict[str, Packing | None]


def planned_bytes(shapes: Shapes, plan: PackingPlan) -> int:
    """Each group adds a 16-bit scale and bias."""
    packings = {name: plan.get(name.removesuffix(".weight")) for name in shapes}
    return int(
        sum(math.prod(shapes[name]) * (p.bits + 32 / p.group_size if p else 16) for name, p in packings.items()) / 8
    )


def quantization_of(plan: PackingPlan) -> dict[str, Any]:
    """The config's entry, as mlx-lm writes it too."""
    packed = Counter(filter(None, plan.values()))
    if not packed:
        return {}
    usual = packed.most_common(1)[0][0]
    others = {module: packing._asdict() if packing else False for module, packing in plan.items() if packing != usual}
    return {"quantization": usual._asdict() | {"mode": "affine"} | others}


class _Shards:
    def __init__(self, folder: Path) -> None:
        self._folder, self._waiting = folder, dict[str, mx.array]()
        self._written: list[list[str]] = []

    def add(self, arrays: dict[str, mx.array]) -> None:
        if self._waiting and sum(array.nbytes for array in (self._waiting | arrays).values()) > SHARD_BYTES:
            self._flush()
        mx.eval(arrays)
        self._waiting |= arrays
        mx.clear_cache()

    def _flush(self) -> None:
        try:
            mx.save_safetensors(
                str(self._folder / f"{len(self._written)}.safetensors"), self._waiting, {"format": "mlx"}
            )
        except RuntimeError as cause:
            raise InputError(f"Cannot write the weights ({cause}). Check the free disk space.") from None
        self._written.append(list(self._waiting))
        self._waiting = {}

    def close(self) -> None:
        self._flush()
        count, places = len(self._written), dict[str, str]()
        for number, tensors in enumerate(self._written):
            name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / f"{number}.safetensors").rename(self._folder / name)
            places |= dict.fromkeys(tensors, name)
        if count > 1:
            (self._folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))


def packing_in(matrix: Matrix) -> Packing | None:
    return None if matrix.scales is None else Packing(matrix.group_size, matrix.bits)


def plainly_rounded(origin: Origin, module: str, packing: Packing | None) -> Matrix:
    """Codes that are already so packed are kept."""
    pieces = []
    for piece in origin.pieces(module):
        if packing_in(piece) != packing:
            piece = (
                Matrix(piece.dense()).packed(packing.bits, (packing.group_size,)) if packing else Matrix(piece.dense())
            )
        pieces.append(piece.astype(origin.dtype))
        mx.eval(pieces[-1].arrays)
    return fuse(pieces)[0]


def plain_matrices(
    origin: Origin, plan: PackingPlan, display: ProgressDisplay, label: str = "Converting"
) -> Iterator[tuple[str, Matrix]]:
    return ((module, plainly_rounded(origin, module, plan[module])) for module in display.track(plan, label))


def write_weights(origin: Origin, matrices: Iterable[tuple[str, Matrix]], folder: Path) -> None:
    shards = _Shards(folder)
    for name in (name for name, shape in origin.shapes.items() if not is_matrix(shape)):
        shards.add({name: origin.array(name).astype(origin.dtype)})
    for module, matrix in matrices:
        shards.add(
            {f"{module}.{part}": a for part, a in zip(("weight", "scales", "biases"), matrix.arrays, strict=False)}
        )
    shards.close()
