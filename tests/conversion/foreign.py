"""A model folder written again in other tools' formats."""

import json
import shutil

import gguf
import mlx.core as mx
import numpy as np

from tests.pairs import edit_json


def weights_of(folder):
    return {name: np.array(a.astype(mx.float32)) for name, a in mx.load(str(folder / "model.safetensors")).items()}


def write_gguf(
    folder, path, encode=lambda name, array: (array.astype(np.float16), None), architecture="llama", **split
):
    """As llama.cpp's converter lays it out. `encode` gives a matrix's data, and its type where that is bytes."""
    config, text = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    heads, writer = config["num_attention_heads"], gguf.GGUFWriter(path, architecture, **split)
    head = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    by_id = {index: token for token, index in text["model"]["vocab"].items()}
    kinds = {token["id"]: 3 if token["special"] else 4 for token in text["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id.get(index, f"[PAD{index}]") for index in range(config["vocab_size"])])
    writer.add_token_types([kinds.get(index, 1 if index in by_id else 5) for index in range(config["vocab_size"])])
    if merges := [merge if isinstance(merge, str) else " ".join(merge) for merge in text["model"]["merges"]]:
        writer.add_token_merges(merges)
    writer.add_bos_token_id(config.get("bos_token_id", 0))
    writer.add_eos_token_id(np.ravel(config["eos_token_id"])[0].item())
    inline = json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template")
    writer.add_chat_template(inline or (folder / "chat_template.jinja").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in weights_of(folder).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            array = array.reshape(-1, 2, head // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        data, kind = encode(name, array) if array.ndim == 2 else (array, None)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _words(codes, order=range(8)):
    """Eight neighbours along the last axis, the first of `order` in the lowest nibble."""
    groups = codes.astype(np.uint32).reshape(len(codes), -1, 8)[:, :, list(order)]
    return np.ascontiguousarray((groups << np.arange(0, 32, 4, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32)).view(
        np.int32
    )


def write_packed(folder, out, kind, shuffled=False):
    """Random 4-bit codes in groups of 32. Gives the dense matrices that they stand for."""
    shutil.copytree(folder, out)
    random, arrays, dense = np.random.default_rng(0), {}, {}
    for name, array in weights_of(folder).items():
        if not name.endswith("proj.weight"):
            arrays[name] = array.astype(np.float16)
            continue
        module, groups = name.removesuffix(".weight"), (array.shape[0], array.shape[1] // 32)
        codes, zeros = random.integers(0, 16, array.shape), random.integers(1, 16, groups)
        scales = random.uniform(0.005, 0.02, groups).astype(np.float16)
        dense[module] = (codes - zeros.repeat(32, axis=1)) * scales.astype(np.float32).repeat(32, axis=1)
        order, index = (0, 2, 4, 6, 1, 3, 5, 7), np.arange(array.shape[1], dtype=np.int32) // 32
        parts = {
            "awq": {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T},
            "gptq": {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T},
            "compressed-tensors": {
                "weight_packed": _words(codes),
                "weight_zero_point": _words(zeros.T).T,
                "weight_scale": scales,
            },
        }[kind] | ({"g_idx": index[::-1] if shuffled else index} if kind == "gptq" else {})
        arrays |= {f"{module}.{part}": np.ascontiguousarray(value) for part, value in parts.items()}
    mx.save_safetensors(str(out / "model.safetensors"), {name: mx.array(array) for name, array in arrays.items()})
    edit_json(out / "config.json", quantization_config={"quant_method": kind, "bits": 4, "group_size": 32})
    return dense
