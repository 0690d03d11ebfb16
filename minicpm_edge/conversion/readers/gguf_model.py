"""A Llama in GGUF, read with the `gguf` package. docs/models.md says which types keep their codes."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type

from minicpm_edge.checkpoint.configs import ConfigFile, target_config
from minicpm_edge.checkpoint.gguf_files import parts_of
from minicpm_edge.checkpoint.inspection import Packing
from minicpm_edge.checkpoint.shapes import is_matrix, target_shapes
from minicpm_edge.conversion.readers.codes import matrix_of
from minicpm_edge.conversion.readers.gguf_header import check_header
from minicpm_edge.conversion.readers.gguf_text import text_files
from minicpm_edge.errors import ModelError
from minicpm_edge.kernels.matrix import Matrix

_ONE, _ZERO = b"\x00\x3c", b"\x00\x00"  # in float16
_UNIT_SCALES = bytes([1] * 4 + [0] * 4 + [1] * 4)
_FLOATS = (Type.F32, Type.F16, Type.BF16)
_WEIGHTS_AT_ONCE = 1 << 22
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "max_position_embeddings": "context_length",
}

# Settings that leave the maths alone, whatever they hold.
_IDLE = ("vocab_size", "tensor_data_layout", "rope.scaling.original_context_length", "rope.scaling.finetuned")


class _Kept(NamedTuple):
    """A type whose codes MLX can hold. With this header in place of its own, a block dequantizes to its raw codes."""

    bits: int
    unit_header: bytes
    zero: int = 0


_KEPT = {
    Type.Q8_0: _Kept(8, _ONE, 128),
    Type.Q4_0: _Kept(4, _ONE, 8),
    Type.Q5_0: _Kept(5, _ONE, 16),
    Type.Q4_1: _Kept(4, _ONE + _ZERO),
    Type.Q5_1: _Kept(5, _ONE + _ZERO),
    Type.Q4_K: _Kept(4, _ONE + _ZERO + _UNIT_SCALES),
    Type.Q5_K: _Kept(5, _ONE + _ZERO + _UNIT_SCALES),
}


class _Tensor(NamedTuple):
    path: Path
    offset: int
    type: Type
    shape: tuple[int, ...]
    nbytes: int


def _with_own_codes(data: np.ndarray, kind: Type) -> Matrix:
    kept, rows = _KEPT[kind], len(data)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    header = blocks[:, : len(kept.unit_header)].copy()
    scales, second = np.ascontiguousarray(header[:, :4]).view("<f2").astype(np.float32)[:, [[0], [-1]]].swapaxes(0, 1)
    biases = -kept.zero * scales if kept.zero else second
    if kind in (Type.Q4_K, Type.Q5_K):
        multiples, minima = gguf.quants.Q4_K.get_scale_min(np.ascontiguousarray(header[:, 4:]))
        scales, biases = scales * multiples, -second * minima
    blocks[:, : header.shape[1]] = np.frombuffer(kept.unit_header, np.uint8)
    codes = gguf.dequantize(blocks.reshape(rows, -1), kind) + kept.zero
    return matrix_of(codes, scales.reshape(rows, -1), biases.reshape(rows, -1), kept.bits, mx.float16)


class GgufModel:
    """Everything is checked here, before any weight is read."""

    def __init__(self, path: Path, sampling: Mapping[str, Any] | None = None) -> None:
        """`sampling` has defaults that were kept beside the file, by the API's names."""
        self.files = [path.with_name(name) for name in parts_of(path.name)]
        self._tensors: dict[str, _Tensor] = {}
        self._metadata: dict[str, Any] = {}
        for part in self.files:
            self._read_header(part)
        if (count := self._metadata.get("split.count") or 1) != len(self.files):
            raise ModelError(f"{path} is one of {count} parts. Keep them together, under their own names.")
        self.values = self._config_values()
        self.config = target_config(ConfigFile(path, self.values))
        self._refuse_other_settings()
        self.shapes = target_shapes(self.config)
        self._by_name = self._match_tensors()
        self.text_files, ends = text_files(self._metadata, path, sampling or {})
        self.values |= ends
        matrices = {tensor.type for tensor in self._by_name.values() if is_matrix(tensor.shape)}
        # Scales in bfloat16 would lose up to 0.5%, and a mix of the two types would run in float32.
        self.dtype = mx.bfloat16 if matrices <= {Type.BF16, Type.F32} else mx.float16

    def _read_header(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                check_header(file)
            reader = gguf.GGUFReader(path)
            self._metadata = {key: field.contents() for key, field in reader.fields.items()} | self._metadata
            for tensor in reader.tensors:
                shape = tuple(map(int, reversed(tensor.shape)))
                self._tensors[tensor.name] = _Tensor(
                    path, tensor.data_offset, tensor.tensor_type, shape, tensor.n_bytes
                )
                if not all(shape) or tensor.data_offset + tensor.n_bytes > path.stat().st_size:
                    raise ValueError(f"it ends inside {tensor.name}")
        except FileNotFoundError:
            raise ModelError(f"The part {path} is missing. Download all the parts into one folder.") from None
        except (ValueError, TypeError, IndexError, KeyError, OverflowError, MemoryError, RecursionError) as cause:
            if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(cause)):
                raise ModelError(
                    f"{path} uses the type number {unknown[1]}, which cannot be read. Use Q4_K_M, Q8_0 or F16."
                ) from None
            raise ModelError(f"{path} is cut short or damaged ({str(cause)[:100]}). Download it again.") from None

    def _config_values(self) -> dict[str, Any]:
        path, found = self.files[0], self._metadata
        if (architecture := found.get("general.architecture")) != "llama" or found.get("llama.expert_count"):
            kind = "a mixture of experts" if architecture == "llama" else f"of the architecture {architecture}"
            raise ModelError(
                f"{path} is {kind}, and minicpm-edge runs only plain llama, which MiniCPM5 is. Use such a file."
            )
        values = {ours: found[f"llama.{theirs}"] for ours, theirs in _SIZES.items() if f"llama.{theirs}" in found}
        for name, value in values.items():
            if isinstance(value, list) and value and value.count(value[0]) == len(value):  # one for each layer
                values[name] = value[0]
        if isinstance(values.get("rms_norm_eps"), float):
            values["rms_norm_eps"] = float(f"{values['rms_norm_eps']:.7g}")  # The value before float32 rounded it.
        embedding = self._tensors.get("token_embd.weight")
        tables = {
            "vocab_size": embedding and embedding.shape[0],
            "tie_word_embeddings": "output.weight" not in self._tensors,
        }
        return {"architectures": ["LlamaForCausalLM"], "model_type": "llama"} | values | tables

    def _refuse_other_settings(self) -> None:
        """Any other setting must be 0, or 1 if it is a scale."""
        head, unscaled = self.config.head_dim, self._metadata.get("llama.rope.scaling.type") == "none"
        usual = {"rope.dimension_count": head, "attention.value_length": head, "attention.causal": True}
        for key, value in self._metadata.items():
            name = key.removeprefix("llama.")
            if name == key or name in (*_SIZES.values(), *_IDLE) or (unscaled and name.startswith("rope.scal")):
                continue
            if value not in ([usual[name]] if name in usual else [0, 1] if re.search("scale|factor", name) else [0]):
                raise ConfigFile(self.files[0], {}).unsupported(key, value)

    def _match_tensors(self) -> dict[str, _Tensor]:
        names, left, path = (
            gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.config.num_hidden_layers),
            dict(self._tensors),
            self.files[0],
        )
        matched = {}
        for name, shape in self.shapes.items():
            theirs = names.get_name(name, [".weight"])
            if theirs not in left or left[theirs].shape != shape:
                raise ModelError(f"{path} lacks the tensor {theirs} of shape {list(shape)}. Download it again.")
            matched[name] = tensor = left.pop(theirs)
            try:
                gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[tensor.type][1]), np.uint8), tensor.type)
            except NotImplementedError:
                raise ModelError(
                    f"{theirs} in {path} is {tensor.type.name}, which cannot be read. Use Q4_K_M, Q8_0 or F16."
                ) from None
        if left:
            raise ModelError(
                f"{path} holds the tensor {next(iter(left))}, which a plain llama has no place for. Use such a file."
            )
        return matched

    def packing_of(self, module: str) -> Packing | None:
        """The best way to store a matrix. Codes that MLX cannot hold are quantized again, with extra bits."""
        tensor = self._by_name[f"{module}.weight"]
        if tensor.type in _FLOATS or tensor.type in _KEPT:
            return Packing(32, _KEPT[tensor.type].bits) if tensor.type in _KEPT else None
        weights, size = gguf.GGML_QUANT_SIZES[tensor.type]
        return Packing(
            32 if tensor.shape[1] % 64 else 64, next((b for b in (4, 5, 6) if b >= 8 * size / weights + 1.4), 8)
        )

    def type_of(self, module: str) -> str | None:
        kind = self._by_name[f"{module}.weight"].type
        return None if kind in _FLOATS else kind.name

    def _rows(self, tensor: _Tensor, step: int) -> Iterator[np.ndarray]:
        """It reads the file and does not map it, because mapped pages would count as our memory."""
        row_bytes = tensor.nbytes // (tensor.shape[0] if len(tensor.shape) == 2 else 1)
        for start in range(0, tensor.nbytes, step * row_bytes):
            count = min(step * row_bytes, tensor.nbytes - start)
            yield np.fromfile(tensor.path, np.uint8, count, offset=tensor.offset + start).reshape(-1, row_bytes)

    def pieces(self, module: str) -> Iterator[Matrix]:
        tensor, head = self._by_name[f"{module}.weight"], self.config.head_dim
        for data in self._rows(tensor, max(1, _WEIGHTS_AT_ONCE // tensor.shape[1] // head) * head):
            if module.endswith(("q_proj", "k_proj")):
                # llama.cpp interleaves the halves of each head, for its own RoPE.
                data = data.reshape(-1, head // 2, 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            if tensor.type in _KEPT:
                yield _with_own_codes(data, tensor.type)
            else:
                yield Matrix(mx.array(gguf.dequantize(data, tensor.type)))

    def array(self, name: str) -> mx.array:
        tensor = self._by_name[name]
        return mx.array(gguf.dequantize(next(self._rows(tensor, 1)), tensor.type)[0])
