"""A target's or a draft's folder as a GGUF, laid out as llama.cpp's converter does it, but with no need of torch."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from minicpm_edge.checkpoint.configs import draft_config, read_config, target_config
from minicpm_edge.checkpoint.inspection import Checkpoint, inspect
from minicpm_edge.checkpoint.shapes import is_matrix
from minicpm_edge.checkpoint.weights import Weights
from minicpm_edge.models.config import StackConfig

# Gives a matrix's data, and its type where that is bytes.
EncodeTensor = Callable[[str, NDArray[np.float32]], tuple[NDArray[Any], Any]]
_NORMAL, _CONTROL, _ADDED, _UNUSED = 1, 3, 4, 5
_DRAFTS_OWN = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}


def as_float16(name: str, array: NDArray[np.float32]) -> tuple[NDArray[Any], Any]:
    return array.astype(np.float16), None


def quantized(kind: str) -> EncodeTensor:
    """Every matrix alike, as we pack them."""
    target = gguf.GGMLQuantizationType[kind]
    return lambda name, array: (gguf.quants.quantize(array, target), target)


def _add_sizes(writer: gguf.GGUFWriter, config: StackConfig, context: int) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    config, text, settings = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    by_id, ids = {index: token for token, index in text["model"]["vocab"].items()}, range(config["vocab_size"])
    kinds = {token["id"]: _CONTROL if token["special"] else _ADDED for token in text["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types([kinds.get(index, _NORMAL if index in by_id else _UNUSED) for index in ids])
    if merges := [merge if isinstance(merge, str) else " ".join(merge) for merge in text["model"]["merges"]]:
        writer.add_token_merges(merges)
    writer.add_bos_token_id(config.get("bos_token_id", 0))
    writer.add_eos_token_id(np.ravel(config["eos_token_id"])[0].item())
    writer.add_chat_template(settings.get("chat_template") or (folder / "chat_template.jinja").read_text())


def _tensors(stored: Checkpoint[Any]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for name, shape in stored.shapes.items():
        weights = Weights(stored, as_float32=True)  # Opened again for each matrix, so that earlier ones are freed.
        array = weights.matrix(name.removesuffix(".weight")).weight if is_matrix(shape) else weights.array(name)
        yield name, np.array(array)


def _add_tensor(
    writer: gguf.GGUFWriter, name: str, own_name: str, array: NDArray[np.float32], encode: EncodeTensor
) -> None:
    data, kind = encode(name, array) if is_matrix(array.shape) else (array, None)
    writer.add_tensor(own_name, data, raw_dtype=kind)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(
    folder: Path, path: Path, encode: EncodeTensor = as_float16, architecture: str = "llama", **split: int
) -> Path:
    file = read_config(folder)
    config, writer = target_config(file), gguf.GGUFWriter(path, architecture, **split)
    _add_sizes(writer, config, config.max_position_embeddings)
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, array in _tensors(inspect(file, config)):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's RoPE for a Llama pairs neighbouring features, and not the two halves.
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        _add_tensor(writer, name, names.get_name(name, [".weight"]), array, encode)
    _finish(writer)
    return path


def write_draft_gguf(folder: Path, target: Path, path: Path, encode: EncodeTensor) -> Path:
    file = read_config(folder)
    config, writer = draft_config(file), gguf.GGUFWriter(path, "dflash")
    _add_sizes(writer, config, target_config(read_config(target)).max_position_embeddings)
    _add_tokenizer(writer, target)
    writer.add_mask_token_id(config.mask_token_id)
    writer.add_uint32("dflash.block_size", config.block_size)
    # llama.cpp counts layers by their inputs, and the config by their outputs.
    writer.add_array("dflash.target_layers", [layer + 1 for layer in config.target_layer_ids])
    writer.add_bool("dflash.sample_from_anchor", True)
    writer.add_bool("dflash.has_confidence_head", True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, array in _tensors(inspect(file, config)):
        module, part = name.rsplit(".", 1)
        _add_tensor(
            writer, name, f"{_DRAFTS_OWN.get(module) or names.get_name(f'model.{module}')}.{part}", array, encode
        )
    _finish(writer)
    return path
