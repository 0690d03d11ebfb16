"""A folder whose tensor headers agree with its config."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from minicpm_edge.checkpoint.configs import ConfigFile
from minicpm_edge.checkpoint.safetensors import Header, local_shards, read_headers
from minicpm_edge.checkpoint.shapes import Shapes, draft_shapes, is_matrix, target_shapes
from minicpm_edge.errors import ForeignFormatError, ModelError
from minicpm_edge.files.model_files import FETCH_AGAIN
from minicpm_edge.models.config import DraftConfig, TargetConfig

ConfigType = TypeVar("ConfigType", TargetConfig, DraftConfig)

_FLOATS = ("BF16", "F16", "F32")
# Harmless extras: a table that RoPE recomputes, and DeepSpec's copies of the target's tables.
_UNUSED = re.compile(r".*rotary_emb\.inv_freq|(lm_head|embed_tokens)\.(weight|scales|biases)")


def file_identity(path: Path) -> tuple[int, ...]:
    """It changes with any write to the file. Hashing gigabytes would take longer than a cached prompt saves."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Packing(NamedTuple):
    group_size: int
    bits: int


@dataclass(frozen=True)
class Checkpoint(Generic[ConfigType]):
    file: ConfigFile
    config: ConfigType
    shards: list[Path]
    shapes: Shapes
    packing: dict[str, Packing]  # by module, for those that are quantized
    # The size of one activation when the model runs as stored. Activations take the first matrix's type.
    value_bytes: int

    @property
    def folder(self) -> Path:
        return self.file.path.parent

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    @property
    def nbytes(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards)

    @property
    def identity(self) -> str:
        return repr((self.config, self.packing, list(map(file_identity, self.shards))))

    @property
    def bits(self) -> int:
        """The width of most of its matrices."""
        widths = [packing.bits for packing in self.packing.values()]
        return max(set(widths), key=widths.count, default=16)


def _packing(file: ConfigFile, module: str) -> Packing:
    settings = file.section("quantization") or file.section("quantization_config")
    if isinstance(settings.get(module), dict):
        settings = {"group_size": 64, "bits": 4} | settings[module]  # MLX's defaults for what an entry omits
    if not settings:
        raise ModelError(f"{module} is quantized, but {file.path} lacks the key quantization. {FETCH_AGAIN}")
    if settings.get("mode", "affine") != "affine":
        raise file.unsupported("quantization mode", settings["mode"])
    for key, allowed in (("group_size", (32, 64, 128)), ("bits", (2, 3, 4, 5, 6, 8))):
        if type(settings.get(key)) is not int or settings[key] not in allowed:
            raise file.invalid(f"quantization.{key}", settings.get(key), f"one of {allowed}")
    return Packing(settings["group_size"], settings["bits"])


def _take(
    headers: dict[str, Header], name: str, shape: tuple[float, ...], dtypes: tuple[str, ...], folder: Path
) -> None:
    found = headers.pop(name, None)
    if found is None:
        raise ModelError(f"{folder} lacks the tensor {name}. {FETCH_AGAIN}")
    if found.shape != shape:
        wanted = ", ".join(f"{size:.10g}" for size in shape)
        raise ModelError(
            f"The tensor {name} in {folder} has shape {list(found.shape)}, but its config calls for [{wanted}]. "
            + FETCH_AGAIN
        )
    if found.dtype not in dtypes:
        raise ModelError(f"The tensor {name} in {folder} is {found.dtype}, not {' or '.join(dtypes)}. {FETCH_AGAIN}")


def _untied(config: Any) -> Any:
    return replace(config, tie_word_embeddings=False)


def inspect(file: ConfigFile, config: ConfigType) -> Checkpoint[ConfigType]:
    folder = file.path.parent
    try:
        shards = local_shards(folder)
        headers = read_headers(shards)
    except OSError as cause:
        raise ModelError(f"Cannot read the weights in {folder}: {cause}. Check their permissions.") from None
    if any(name.endswith((".qweight", ".weight_packed")) for name in headers):
        raise ForeignFormatError(folder, "GPTQ or AWQ")
    if isinstance(config, TargetConfig) and "lm_head.weight" in headers:
        # A head that is stored is the one that was trained, whatever the config says of tying.
        config = _untied(config)
    shapes = target_shapes(config) if isinstance(config, TargetConfig) else draft_shapes(config)
    first = next(iter(shapes))
    typed = headers.get(first.replace(".weight", ".scales")) or headers.get(first)
    packing = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if is_matrix(shape) and f"{module}.scales" in headers:
            group_size, bits = packing[module] = _packing(file, module)
            _take(headers, name, (shape[0], shape[1] * bits / 32), ("U32",), folder)
            for part in ("scales", "biases"):
                _take(headers, f"{module}.{part}", (shape[0], shape[1] / group_size), _FLOATS, folder)
        else:
            _take(headers, name, shape, _FLOATS, folder)
    for name in headers:
        if not _UNUSED.fullmatch(name):
            raise ModelError(f"{folder} holds the tensor {name}, which its config has no place for. {FETCH_AGAIN}")
    return Checkpoint(file, config, shards, shapes, packing, 4 if typed and typed.dtype == "F32" else 2)
