"""Reads AWQ, GPTQ and compressed-tensors, which it detects by their tensors' shapes.

Their quantization codes are kept.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from minicpm_edge.checkpoint.configs import ConfigFile, target_config
from minicpm_edge.checkpoint.inspection import Packing
from minicpm_edge.checkpoint.safetensors import local_shards, read_headers
from minicpm_edge.checkpoint.shapes import target_shapes
from minicpm_edge.conversion.readers.codes import matrix_of
from minicpm_edge.errors import ModelError
from minicpm_edge.files.model_files import FETCH_AGAIN, read_model_json
from minicpm_edge.kernels.matrix import Matrix

# Which nibble of an AWQ word holds each of its eight neighbours.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_WAY_OUT = "Convert the model's unquantized safetensors or a GGUF instead."
_PARTS = {"weight", "bias", "qweight", "qzeros", "scales", "g_idx"}
_PARTS |= {f"weight_{part}" for part in ("packed", "scale", "zero_point", "g_idx", "shape")}


class _Layout(NamedTuple):
    kind: str
    bits: int
    group_size: int  # as stored, which may be wider than any of MLX's


def _unpacked(words: np.ndarray, bits: int, order: tuple[int, ...] = ()) -> Any:
    """Along the last axis."""
    shifts = bits * np.array(order or range(32 // bits), np.uint32)
    return (words.view(np.uint32)[..., None] >> shifts & (2**bits - 1)).astype(np.uint8).reshape(len(words), -1)


class PackedModel:
    """Everything is checked here, before any large tensor is read."""

    def __init__(self, file: ConfigFile) -> None:
        self._folder = folder = file.path.parent
        beside = read_model_json(folder / "quantize_config.json") if (folder / "quantize_config.json").exists() else {}
        self._settings = beside | file.section("quantization_config")
        self.files = local_shards(folder)
        self._headers = read_headers(self.files)
        self.values = {key: value for key, value in file.values.items() if key != "quantization_config"}
        if any(name.startswith("lm_head.") for name in self._headers):
            self.values["tie_word_embeddings"] = False
        self.config = target_config(ConfigFile(file.path, self.values))
        self.shapes = target_shapes(self.config)
        modules = {name.removesuffix(".weight"): shape for name, shape in self.shapes.items()}
        self._layouts = {module: layout for module, shape in modules.items() if (layout := self._layout(module, shape))}
        for name in self._headers:
            module, _, part = name.rpartition(".")
            if not (name.endswith("rotary_emb.inv_freq") or (module in modules and part in _PARTS)):
                raise ModelError(f"{folder} holds the tensor {name}, which a plain llama has no place for. {_WAY_OUT}")
            if name.endswith(".bias") and self._read(name).any():
                raise ModelError(f"{folder} holds the bias {name}, which a plain llama has no place for. {_WAY_OUT}")
        types = {header.dtype for name, header in self._headers.items() if name.endswith(("scales", "weight_scale"))}
        self.dtype = mx.bfloat16 if types == {"BF16"} else mx.float16

    def _shape(self, name: str) -> tuple[int, ...] | None:
        return self._headers[name].shape if name in self._headers else None

    def _layout(self, module: str, shape: tuple[int, ...]) -> _Layout | None:
        if self._shape(f"{module}.weight") == shape and self._headers[f"{module}.weight"].dtype in (
            "F16",
            "BF16",
            "F32",
        ):
            return None
        codes, compressed = self._shape(f"{module}.qweight"), self._shape(f"{module}.weight_packed")
        scales = self._shape(f"{module}.scales") or (self._shape(f"{module}.weight_scale") or ())[::-1]
        if not (codes or compressed) or len(shape) != 2 or len(scales) != 2:
            raise ModelError(
                f"{self._folder} lacks the tensor {module}.weight, or packs it in an unknown way. {FETCH_AGAIN}"
            )
        (outputs, inputs), groups = shape, max(scales[0], 1)
        for bits in (4, 8, 2) if scales[1] == outputs else ():
            each, zeros = 32 // bits, self._shape(f"{module}.qzeros") == (groups, outputs * bits // 32)
            fits = {
                "AWQ": bits == 4 and codes == (inputs, outputs // each) and zeros,
                "GPTQ": codes == (inputs // each, outputs) and zeros,
                "compressed-tensors": compressed == (outputs, inputs // each)
                and self._shape(f"{module}.weight_zero_point") in (None, (outputs // each, groups)),
            }
            if kind := next((kind for kind, fit in fits.items() if fit), None):
                self._check_groups(module, inputs, groups)
                return _Layout(kind, bits, inputs // groups)
        raise ModelError(
            f"{module} in {self._folder} is packed as neither AWQ GEMM nor GPTQ of 2, 4 or 8 bits. {_WAY_OUT}"
        )

    def _check_groups(self, module: str, inputs: int, groups: int) -> None:
        if inputs % (32 * groups):
            raise ModelError(
                f"{module} in {self._folder} has groups of {inputs / groups:g}, and MLX needs 32 or more. {_WAY_OUT}"
            )
        for name in {f"{module}.g_idx", f"{module}.weight_g_idx"} & self._headers.keys():
            if not np.array_equal(self._read(name), np.arange(inputs) // (inputs // groups)):
                raise ModelError(
                    f"{self._folder} uses act-order (desc_act), whose shuffled groups MLX cannot hold. {_WAY_OUT}"
                )

    def array(self, name: str) -> mx.array:
        # Opened anew each time, since a tensor once read lives as long as its opener.
        opened = (cast(dict[str, mx.array], mx.load(str(file), format="safetensors")) for file in self.files)
        mx.eval(found := next(arrays[name] for arrays in opened if name in arrays))  # before the GPU can wait for it
        return found

    def _read(self, name: str) -> Any:
        array = self.array(name)
        return np.array(array.astype(mx.float32) if mx.issubdtype(array.dtype, mx.floating) else array)

    def packing_of(self, module: str) -> Packing | None:
        layout = self._layouts.get(module)
        return (
            Packing(next(size for size in (128, 64, 32) if not layout.group_size % size), layout.bits)
            if layout
            else None
        )

    def type_of(self, module: str) -> str | None:
        return self._layouts[module].kind if module in self._layouts else None

    def pieces(self, module: str) -> Iterator[Matrix]:
        if not (packing := self.packing_of(module)):
            yield Matrix(self.array(f"{module}.weight"))
            return
        kind, bits, group_size = self._layouts[module]
        if kind == "compressed-tensors":
            codes, scales = _unpacked(self._read(f"{module}.weight_packed"), bits), self._read(f"{module}.weight_scale")
            zeros: Any = 2 ** (bits - 1)
            if f"{module}.weight_zero_point" in self._headers:
                zeros = _unpacked(self._read(f"{module}.weight_zero_point").T.copy(), bits).T
        else:
            words, scales = self._read(f"{module}.qweight"), self._read(f"{module}.scales").T
            order = _AWQ_ORDER if kind == "AWQ" else ()
            codes = _unpacked(words, bits, order).T if order else _unpacked(words.T.copy(), bits)
            zeros = _unpacked(self._read(f"{module}.qzeros"), bits, order).T.astype(np.int32)
            if kind == "GPTQ" and "gptq_v2" not in (
                self._settings.get("checkpoint_format"),
                self._settings.get("format"),
            ):
                zeros = (zeros + 1) % 2**bits
        wide = (np.repeat(part, group_size // packing.group_size, axis=1) for part in (scales, -scales * zeros))
        yield matrix_of(codes, next(wide), next(wide), bits, self.dtype)
