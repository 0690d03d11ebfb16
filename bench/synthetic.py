"""Model folders with made-up weights, for counting and testing where the real ones cannot be had."""

import json
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from minicpm_edge.checkpoint.configs import ConfigFile, draft_config, target_config
from minicpm_edge.checkpoint.shapes import Shapes, draft_shapes, is_matrix, target_shapes

ConfigValues = dict[str, Any]
Fill = Callable[[str, tuple[int, ...]], mx.array]

CONTROL_TOKENS = (
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<tool_response>",
    "</tool_response>",
    "<function",
    "</function>",
    "<param",
    "</param>",
    "/think",
)
_LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
FIRST_EXTRA_ID = len(CONTROL_TOKENS) + len(_LETTERS)


def target_values(**changes: Any) -> ConfigValues:
    """MiniCPM5-2B's sizes, unless changed."""
    return {
        "model_type": "llama",
        "vocab_size": 130560,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 42,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5000000,
        "tie_word_embeddings": False,
        "eos_token_id": [1, 3],
    } | changes


def narrow_values(**changes: Any) -> ConfigValues:
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    return target_values(**sizes | {"num_attention_heads": 4, "head_dim": 32} | changes)


def draft_values(target: ConfigValues, **changes: Any) -> ConfigValues:
    """A draft for this target; for MiniCPM5-2B, with the sizes of its own."""
    real = target["num_hidden_layers"] == 42
    shared = {key: value for key, value in target.items() if key not in ("rope_theta", "quantization")}
    return shared | {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 5 if real else 1,
        "num_target_layers": target["num_hidden_layers"],
        "target_layer_ids": [1, 10, 20, 30, 39] if real else [0, 1],
        "rope_parameters": {"rope_theta": target["rope_theta"], "rope_type": "default"},
        "block_size": 7,
        "mask_token_id": 12,
        "markov_rank": 256 if real else 64,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        **changes,
    }


def byte_tokenizer(extra: Sequence[bytes] = ()) -> Tokenizer:
    """One token a byte. Each of `extra` gets an id that decodes to it, and that no text encodes to."""
    printable = [byte for byte in range(256) if chr(byte) in _LETTERS]
    others = [byte for byte in range(256) if byte not in printable]
    letter = {byte: chr(byte) for byte in printable} | {byte: chr(256 + n) for n, byte in enumerate(others)}
    aliases = ["".join(letter[byte] for byte in piece) + f"\u2400{n}" for n, piece in enumerate(extra)]
    vocabulary = {token: index for index, token in enumerate([*CONTROL_TOKENS, *_LETTERS, *aliases])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(Regex("\u2400\\d+"), ""), decoders.ByteLevel()])
    tokenizer.add_tokens(
        [AddedToken(token, special="think>" not in token, normalized=False) for token in CONTROL_TOKENS]
    )
    return tokenizer


def _write_configs(folder: Path, config: ConfigValues) -> Shapes:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    file = ConfigFile(folder / "config.json")
    if file.is_draft:
        return draft_shapes(draft_config(file))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return target_shapes(target_config(file))


def random_fill(seed: int) -> Fill:
    def fill(name: str, shape: tuple[int, ...]) -> mx.array:
        key = mx.random.key(seed + zlib.crc32(name.encode()))
        spread = math.sqrt(3 / shape[-1]) if len(shape) == 2 else 0.3
        return mx.random.uniform(-spread, spread, shape, key=key) + (len(shape) == 1)

    return fill


def write_model(folder: Path, config: ConfigValues, fill: Fill | None = None) -> Path:
    """In bfloat16, packed as the config's `quantization` says. The weights are random unless `fill` makes them."""
    fill = fill or random_fill(0)
    arrays: dict[str, mx.array] = {}
    for name, shape in _write_configs(folder, config).items():
        module, parts = name.removesuffix(".weight"), [fill(name, shape).astype(mx.bfloat16)]
        packing = config.get("quantization", {})
        if is_matrix(shape) and (packing := packing.get(module, packing)):
            parts = list(mx.quantize(parts[0], group_size=packing["group_size"], bits=packing["bits"]))
        mx.eval(parts)
        arrays |= dict(zip((name, f"{module}.scales", f"{module}.biases"), parts, strict=False))
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    return folder


def write_hollow_model(folder: Path, config: ConfigValues) -> Path:
    """True headers on a sparse file, which takes no time and no disk."""
    bits, header, size = config.get("quantization", {}).get("bits"), {}, 0
    for name, shape in _write_configs(folder, config).items():
        tensors = {name: ("BF16", shape)}
        if bits and is_matrix(shape):
            module, groups = name.removesuffix(".weight"), ("BF16", (shape[0], shape[1] // 64))
            tensors = {
                name: ("U32", (shape[0], shape[1] * bits // 32)),
                f"{module}.scales": groups,
                f"{module}.biases": groups,
            }
        for tensor, (dtype, dimensions) in tensors.items():
            end = size + math.prod(dimensions) * (4 if dtype == "U32" else 2)
            header[tensor], size = {"dtype": dtype, "shape": dimensions, "data_offsets": [size, end]}, end
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + size)
    return folder
