"""config.json, checked. An option that would change the maths is honoured or refused, never ignored."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from minicpm_edge.checkpoint.gguf_files import quantizations
from minicpm_edge.errors import ForeignFormatError, InputError, ModelError
from minicpm_edge.files.model_files import FETCH_AGAIN, read_model_json
from minicpm_edge.models.config import DraftConfig, TargetConfig
from minicpm_edge.options import SAMPLING, Sampling, check_options

CONVERSION_RECORD = "conversion.json"
CONVERSION_VERSION = 1

# Options that we do not implement, with the values at which they change nothing. They may also be absent or null.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_traditional": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_sliding_window": (False,),
    "use_qk_norm": (False,),
    "quantize_activations": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "scale_emb": (1,),
    "scale_depth": (),
    "dim_model_base": (),
    "clip_qkv": (),
    "no_rope_layers": (),
    "model_file": (),
}
_NEUTRAL_IN_A_DRAFT: dict[str, tuple[Any, ...]] = {
    "attention_mode": ("gqa",),
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
    "enable_confidence_head": (True,),
    "confidence_head_with_markov": (True,),
    "sample_from_anchor": (True,),
}
_MAX_LAYERS, _MAX_BLOCK = 1024, 31


class ConfigFile:
    def __init__(self, path: Path, values: dict[str, Any] | None = None) -> None:
        self.path = path
        self.values = read_model_json(path) if values is None else values

    def invalid(self, key: str, value: Any, wanted: str) -> ModelError:
        if value is None:
            return ModelError(f"{self.path} lacks the key {key}. {FETCH_AGAIN}")
        return ModelError(f"{self.path} has {key} = {value!r}, which must be {wanted}. {FETCH_AGAIN}")

    def unsupported(self, key: str, value: Any) -> ModelError:
        return ModelError(
            f"{self.path} sets {key} = {value!r}, which minicpm-edge does not support. "
            "Use a model without it, such as MiniCPM5-2B."
        )

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def whole(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, value, f"a whole number from {least} to {most}")
        return value

    def positive(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, value, "a positive number")
        return float(value)

    def section(self, key: str) -> dict[str, Any]:
        section = self.get(key, {})
        if not isinstance(section, dict):
            raise self.invalid(key, section, "an object")
        return section

    def ids(self, key: str) -> list[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(item) is int and item >= 0 for item in ids):
            raise self.invalid(key, value, "one or more whole numbers")
        return ids

    def require_neutral(self, options: dict[str, tuple[Any, ...]]) -> None:
        for key, neutral in options.items():
            if self.get(key) is not None and self.values[key] not in neutral:
                raise self.unsupported(key, self.values[key])

    @property
    def is_draft(self) -> bool:
        return "target_layer_ids" in self.values or "DSpark" in str(self.get("architectures"))


def read_config(folder: Path) -> ConfigFile:
    if not (folder / "config.json").exists():
        refuse_gguf(folder, (file.name for file in folder.glob("*.gguf")))
        raise ModelError(f"{folder} has no config.json. Pass the folder that holds the model's files.")
    if (folder / CONVERSION_RECORD).exists():
        version = ConfigFile(folder / CONVERSION_RECORD).whole("format_version")
        if version > CONVERSION_VERSION:
            raise ModelError(f"{folder} was converted to format {version} by a newer minicpm-edge. Upgrade it.")
    return ConfigFile(folder / "config.json")


def refuse_gguf(where: object, listing: Iterable[str]) -> None:
    if kinds := list(quantizations(listing).values()):
        usual = next((kind for kind in kinds if kind.upper() == "Q4_K_M"), kinds[0])
        raise ForeignFormatError(where, "GGUF", usual if len(kinds) > 1 else None)


def config_for_mlx_lm(values: dict[str, Any], config: TargetConfig) -> dict[str, Any]:
    """mlx-lm reads RoPE's theta under one key only, and silently uses 10000 if that is missing."""
    explicit = {
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": config.tie_word_embeddings,
        "rope_scaling": None,
    }
    packing = values.get("quantization") or values.get("quantization_config")
    return values | explicit | ({"quantization": packing} if packing else {})


def _rope_theta(file: ConfigFile) -> float:
    """transformers 5 moved it into `rope_parameters`. A default would give fluent nonsense, so there is none."""
    thetas = [file.get("rope_theta")]
    for key in ("rope_parameters", "rope_scaling"):
        section = dict(file.section(key))
        thetas.append(section.pop("rope_theta", None))
        kinds = [section.pop(name, "default") for name in ("rope_type", "type")]
        if kinds != ["default"] * 2 or any(value not in (None, 1) for value in section.values()):
            raise file.unsupported(f"RoPE scaling, {key}", file.values[key])
    given = {file.positive("rope_theta", theta) for theta in thetas if theta is not None}
    if len(given) > 1:
        raise ModelError(f"{file.path} gives rope_theta twice, as {min(given):g} and {max(given):g}. Keep one.")
    return file.positive("rope_theta", next(iter(given), None))


def _stack(file: ConfigFile) -> dict[str, Any]:
    file.require_neutral(_NEUTRAL)
    if file.get("sliding_window") and file.get("use_sliding_window") is not False:
        raise file.unsupported("sliding_window", file.values["sliding_window"])
    kinds = file.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise file.unsupported("layer_types", kinds)
    if method := file.section("quantization_config").get("quant_method"):
        raise ForeignFormatError(file.path.parent, str(method).upper())
    hidden, heads = file.whole("hidden_size"), file.whole("num_attention_heads")
    kv_heads, head_dim = file.whole("num_key_value_heads", heads), file.whole("head_dim", hidden // heads)
    if heads % kv_heads:
        raise file.invalid("num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads")
    if head_dim % 2:
        raise file.invalid("head_dim", head_dim, "even")
    return {
        "vocab_size": file.whole("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": file.whole("intermediate_size"),
        "num_hidden_layers": file.whole("num_hidden_layers", most=_MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": file.positive("rms_norm_eps", file.get("rms_norm_eps")),
        "rope_theta": _rope_theta(file),
    }


def target_config(file: ConfigFile) -> TargetConfig:
    if file.is_draft:
        raise ModelError(f"{file.path.parent} is a DSpark draft, not a model. Pass it as `draft`, with its target.")
    if file.get("model_type") is None:
        raise file.invalid("model_type", None, "llama")
    file.require_neutral({"model_type": ("llama",), "architectures": (["LlamaForCausalLM"],)})
    tied = file.get("tie_word_embeddings", False)
    if not isinstance(tied, bool):
        raise file.invalid("tie_word_embeddings", tied, "true or false")
    context = file.whole("max_position_embeddings", least=2)
    return TargetConfig(**_stack(file), max_position_embeddings=context, tie_word_embeddings=tied)


def draft_config(file: ConfigFile) -> DraftConfig:
    if not file.is_draft:
        raise ModelError(f"{file.path.parent} is a model, not a DSpark draft. Pass it as `model`, or fix `draft`.")
    file.require_neutral({"model_type": ("qwen3",), "architectures": (["Qwen3DSparkModel"],)})
    stack = _stack(file)
    file.require_neutral({**_NEUTRAL_IN_A_DRAFT, "draft_vocab_size": (stack["vocab_size"],)})
    target_layers, aux_layers = file.whole("num_target_layers"), file.ids("target_layer_ids")
    if not aux_layers or max(aux_layers) >= target_layers:
        raise file.invalid("target_layer_ids", file.get("target_layer_ids"), f"layers below {target_layers}")
    return DraftConfig(
        **stack,
        block_size=file.whole("block_size", most=_MAX_BLOCK),
        mask_token_id=file.whole("mask_token_id", least=0, most=stack["vocab_size"] - 1),
        markov_rank=file.whole("markov_rank"),
        num_target_layers=target_layers,
        target_layer_ids=tuple(aux_layers),
    )


def check_fit(draft: DraftConfig, target: TargetConfig, draft_name: str, target_name: str) -> None:
    for made_for, found, what in (
        (draft.num_target_layers, target.num_hidden_layers, "{} layers"),
        (draft.hidden_size, target.hidden_size, "a hidden size of {}"),
        (draft.vocab_size, target.vocab_size, "a vocabulary of {}"),
    ):
        if made_for != found:
            raise ModelError(
                f"The draft {draft_name} was made for a target with {what.format(made_for)}, but {target_name} "
                f'has {what.format(found)}. Pass a matching draft, or `draft="none"`.'
            )


def generation_defaults(config: ConfigFile) -> tuple[Sampling, set[int]]:
    """The model's own sampling settings, and the ids that either config says end a reply."""
    end_ids, path = set(config.ids("eos_token_id")), config.path.with_name("generation_config.json")
    if not path.exists():
        return Sampling(), end_ids
    file = ConfigFile(path)
    given = {name: file.get(name) for name in SAMPLING}
    if file.get("do_sample") is not None:
        given["temperature"] = file.get("temperature", 1.0) if file.get("do_sample") else 0.0
    if given["top_k"] == -1:
        given["top_k"] = 0
    try:
        checked = check_options(given)
    except InputError as error:
        raise ModelError(f"In {path}, {error} Correct it, or remove it.") from None
    return Sampling(**checked), end_ids | set(file.ids("eos_token_id"))
