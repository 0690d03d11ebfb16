"""Checked files as lazy arrays, in the precision that they will run in."""

from typing import Any, cast

import mlx.core as mx

from minicpm_edge.checkpoint.adapters import Adapter
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.kernels.matrix import Matrix
from minicpm_edge.models.tensors import part_of


def lora_arrays(adapter: Adapter) -> dict[str, tuple[mx.array, mx.array]]:
    """By module, [rank, inputs] and [outputs, rank] in float32, the second with the scale in it."""
    # Opened once, since each opening holds a descriptor until it is read, and a Mac allows 256.
    arrays, found = cast(dict[str, mx.array], mx.load(str(adapter.file), format="safetensors")), {}
    for module, lora in adapter.modules.items():
        mx.eval(halves := [arrays[lora.down], arrays[lora.up]])
        down, up = ((half.T if adapter.inputs_first else half).astype(mx.float32) for half in halves)
        found[module] = down, up * lora.scale
    return found


def table_arrays(adapter: Adapter) -> dict[str, mx.array]:
    """By module, and still unread."""
    arrays = cast(dict[str, mx.array], mx.load(str(adapter.file), format="safetensors")) if adapter.tables else {}
    return {module: arrays[name] for module, name in adapter.tables.items()}


class Weights:
    """Reads each tensor when it is asked for. If the GPU's work had to wait for a slow disk, that work could time out.

    If it is `lazy`, the caller must evaluate `raw` first. The caller should drop this object before that, so that each
    raw array is freed after use.
    """

    def __init__(
        self,
        stored: Checkpoint[Any],
        *,
        as_float32: bool = False,
        dtype: mx.Dtype | None = None,
        bits: int = 16,
        adapter: Adapter | None = None,
        lazy: bool = False,
    ) -> None:
        """`bits` packs what is stored dense, `as_float32` unpacks to float32, and `dtype` is that of activations."""
        self._packing, self._expand, self._bits = stored.packing, as_float32, bits
        self._loras, self._lazy = lora_arrays(adapter) if adapter else {}, lazy
        self._tables = table_arrays(adapter) if adapter else {}
        self.packed = bool(stored.packing) and not as_float32
        self.raw: dict[str, list[mx.array]] = {}  # as the files have them, by the part of the model that they go into
        self._arrays: dict[str, mx.array] = {}
        for shard in stored.shards:
            self._arrays |= cast(dict[str, mx.array], mx.load(str(shard), format="safetensors"))
        # One stray float32 tensor would promote everything after it, so all take the first matrix's type.
        first = next(iter(stored.shapes)).removesuffix(".weight")
        self.dtype = mx.float32 if as_float32 else dtype or self._stored(first).dtype

    def _stored(self, module: str) -> Matrix:
        if module not in self._packing:
            return Matrix(self._arrays[f"{module}.weight"])
        weight, scales, biases = (self._arrays[f"{module}.{part}"] for part in ("weight", "scales", "biases"))
        return Matrix(weight, scales, biases, *self._packing[module])

    def matrix(self, module: str) -> Matrix:
        matrix = Matrix(self._tables[module]) if module in self._tables else self._stored(module)
        self._note(module, matrix.arrays)
        if module in self._tables and (packing := self._packing.get(module)):
            matrix = matrix.astype(self.dtype).packed(packing.bits, [packing.group_size])
        if self._bits < 16 and matrix.scales is None:
            matrix = matrix.packed(self._bits)
        matrix = matrix.astype(self.dtype)
        if module in self._loras:
            down, up = self._loras[module]
            matrix = matrix._replace(lora=(down.astype(self.dtype), up.astype(self.dtype)))
        return Matrix(matrix.dense()) if self._expand else matrix

    def array(self, name: str) -> mx.array:
        self._note(name, [self._arrays[name]])
        return self._arrays[name].astype(self.dtype)

    def _note(self, name: str, arrays: list[mx.array]) -> None:
        if self._lazy:
            self.raw.setdefault(part_of(name), []).extend(arrays)
        else:
            mx.eval(arrays)
