"""Finds the model to convert, detects its format from its contents, and gives all formats one interface."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import mlx.core as mx

from minicpm_edge.checkpoint import gguf_files
from minicpm_edge.checkpoint.adapters import Adapter
from minicpm_edge.checkpoint.configs import ConfigFile, draft_config, read_config, target_config
from minicpm_edge.checkpoint.inspection import Checkpoint, Packing, inspect
from minicpm_edge.checkpoint.safetensors import local_shards, read_headers, shard_names
from minicpm_edge.checkpoint.shapes import Shapes
from minicpm_edge.checkpoint.sources import DRAFT_FILES, TARGET_FILES, TEXT_FILES, FileList, ModelSource, locate
from minicpm_edge.checkpoint.weights import Weights, lora_arrays, table_arrays
from minicpm_edge.conversion.job import ConversionJob
from minicpm_edge.conversion.readers.awq_gptq import PackedModel
from minicpm_edge.conversion.staging import LICENCES
from minicpm_edge.errors import ForeignFormatError, ModelError
from minicpm_edge.kernels.matrix import Matrix
from minicpm_edge.options import SAMPLING

_NAMED_QUANTIZATION = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(.+?)(?::([\w.-]+))?")


class Origin(Protocol):
    values: dict[str, Any]  # of its config
    config: Any
    shapes: Shapes
    files: list[Path]
    dtype: mx.Dtype

    def packing_of(self, module: str) -> Packing | None: ...

    def type_of(self, module: str) -> str | None:
        """The name of its quantization, if it has one."""

    def pieces(self, module: str) -> Iterator[Matrix]:
        """Its rows, some at a time."""

    def array(self, name: str) -> mx.array: ...


class OwnFormat:
    """Safetensors that load as they are."""

    def __init__(self, checkpoint: Checkpoint[Any]) -> None:
        self.checkpoint, self.config, self.shapes, self.files = (
            checkpoint,
            checkpoint.config,
            checkpoint.shapes,
            checkpoint.shards,
        )
        self.values = checkpoint.file.values
        self.dtype = mx.bfloat16 if checkpoint.value_bytes == 4 else Weights(checkpoint).dtype

    def packing_of(self, module: str) -> Packing | None:
        return self.checkpoint.packing.get(module)

    def type_of(self, module: str) -> str | None:
        return f"{packing.bits}-bit" if (packing := self.packing_of(module)) else None

    def pieces(self, module: str) -> Iterator[Matrix]:
        # Opened anew each time, since a tensor once read lives as long as its opener.
        yield Weights(self.checkpoint, dtype=self.dtype).matrix(module)

    def array(self, name: str) -> mx.array:
        return Weights(self.checkpoint).array(name)


class Merged:
    """Another origin, with an adapter added to its matrices."""

    def __init__(self, base: Origin, adapter: Adapter) -> None:
        self.values, self.config, self.shapes = base.values, base.config, base.shapes
        self.files, self.dtype, self._base, self._loras = base.files, base.dtype, base, lora_arrays(adapter)
        self._adapter = adapter

    def packing_of(self, module: str) -> Packing | None:
        return self._base.packing_of(module)

    def type_of(self, module: str) -> str | None:
        return self._base.type_of(module)

    def pieces(self, module: str) -> Iterator[Matrix]:
        row = 0
        table = table_arrays(self._adapter).get(module)
        for piece in self._base.pieces(module) if table is None else [Matrix(table)]:
            if module in self._loras:
                down, up = self._loras[module]
                piece = Matrix(piece.astype(mx.float32).dense() + up[row : row + len(piece.weight)] @ down)
            row += len(piece.weight)
            yield piece

    def array(self, name: str) -> mx.array:
        return self._base.array(name)


def fetched(source: ModelSource, job: ConversionJob) -> ModelSource:
    if source.notice:
        job.tell(source.notice)
    source.fetch(job.display)
    return source


def _gguf(job: ConversionJob, name: str, quantization: str | None) -> tuple[ModelSource, Origin]:
    from minicpm_edge.conversion.readers.gguf_model import GgufModel

    if name.startswith(gguf_files.OLLAMA):
        blob, parameters = gguf_files.ollama_model(name)
        named = {key.replace("repeat_penalty", "repetition_penalty"): value for key, value in parameters.items()}
        if others := ", ".join(key for key in named if key not in SAMPLING):
            job.tell(f"A model's folder has no place for Ollama's parameters {others}. Set them in config.toml.")
        return ModelSource(name, blob.parent), GgufModel(blob, {k: v for k, v in named.items() if k in SAMPLING})
    if os.path.isfile(path := Path(name).expanduser()):
        return ModelSource(path.name, path.parent), GgufModel(path)
    pick = partial(gguf_files.pick, quantization)
    source = fetched(
        locate(name, FileList((), (), LICENCES, lambda _, listing, where: pick(listing, where)), job.hub, job.revision),
        job,
    )
    listing = [str(file.relative_to(source.folder)) for pattern in ("*", "*/*") for file in source.folder.glob(pattern)]
    return source, GgufModel(source.folder / pick(listing, name)[0])


def find(job: ConversionJob) -> tuple[ModelSource, Origin]:
    path = Path(job.source).expanduser()
    if job.source.startswith(gguf_files.OLLAMA) or gguf_files.is_gguf(path):
        return _gguf(job, job.source, None)
    named = _NAMED_QUANTIZATION.fullmatch(job.source)
    name, quantization = named.groups() if named and not os.path.exists(path) else (job.source, None)
    if quantization:
        return _gguf(job, name, quantization)
    try:
        wanted = FileList(DRAFT_FILES.required, (), (*TEXT_FILES, *LICENCES, "quantize_config.json"), shard_names)
        source = locate(name, wanted, job.hub, job.revision)
        file = read_config(source.folder)
        plain = ConfigFile(
            file.path, {key: value for key, value in file.values.items() if key != "quantization_config"}
        )
        config: Any = draft_config(plain) if file.is_draft else target_config(plain)
        if not file.is_draft and source.revision:
            source = locate(
                name, FileList(TARGET_FILES.required, TARGET_FILES.optional, wanted.rare), job.hub, job.revision
            )
        names = read_headers(local_shards(fetched(source, job).folder))
    except ForeignFormatError as error:
        if error.kind == "GGUF":
            return _gguf(job, name, None)
        raise
    if any(tensor.endswith((".qweight", ".weight_packed")) for tensor in names):
        return source, PackedModel(file)
    if method := file.section("quantization_config").get("quant_method"):
        raise ModelError(
            f"{name} is quantized by {method}, which cannot be read. Convert the unquantized model or a GGUF."
        )
    return source, OwnFormat(inspect(file, config))
