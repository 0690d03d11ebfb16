"""A LoRA adapter in mlx-lm's layout or PEFT's, checked against its model. No weight is read here."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from minicpm_edge.checkpoint.configs import ConfigFile
from minicpm_edge.checkpoint.safetensors import Header, read_headers
from minicpm_edge.checkpoint.shapes import Shapes, is_matrix
from minicpm_edge.errors import ModelError

CONFIG = "adapter_config.json"
_MLX_LM, _PEFT = "adapters.safetensors", "adapter_model.safetensors"
_NAMES = {
    _MLX_LM: re.compile(r"(.+)\.lora_([ab])"),
    _PEFT: re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight"),
}
# What torch.compile, FSDP and DDP put into the names of a model that they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|module)\.")
# PEFT saves the frozen head beside a LoRA on it.
_COPY_OF_THE_HEAD = "lm_head.base_layer.weight"
# It may also save these two whole, trained or not.
_TABLE = re.compile(
    r"(?:base_model\.model\.)?(model\.embed_tokens|lm_head)(?:\.modules_to_save(?:\.default)?)?\.weight"
)
_CHANGE_THE_MATHS = (
    "use_dora",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
)
_REWRITE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Lora(NamedTuple):
    down: str  # the two tensors' names
    up: str
    scale: float


@dataclass(frozen=True)
class Adapter:
    file: Path
    modules: dict[str, Lora]
    tables: dict[str, str]  # by module, the tensor that takes the place of the model's own

    @property
    def inputs_first(self) -> bool:
        """mlx-lm keeps its matrices the other way round from every other."""
        return self.file.name == _MLX_LM


def weights_file(listing: Iterable[str], where: str) -> list[str]:
    files = set(listing)
    if found := [name for name in _NAMES if name in files]:
        return found[:1]
    if "adapter_model.bin" in files:
        raise ModelError(f"The adapter {where} is a pickle, which could run code. Save it as safetensors.")
    raise ModelError(f"{where} has neither {_MLX_LM} nor {_PEFT}. Pass a LoRA adapter's folder.")


def _cannot_apply(folder: Path, what: str) -> ModelError:
    return ModelError(
        f"The adapter in {folder} {what}, and only plain LoRA can be applied. Merge it with the tool that trained it."
    )


def _check_kind(config: ConfigFile) -> None:
    folder = config.path.parent
    for key in ("fine_tune_type", "peft_type"):
        if str(config.get(key, "lora")).lower() != "lora":
            raise _cannot_apply(folder, f"has the {key} {config.get(key)}")
    for key in _CHANGE_THE_MATHS:
        if config.get(key):
            raise _cannot_apply(folder, f"sets {key}")
    if str(config.get("init_lora_weights")).lower().startswith(_REWRITE_THE_BASE):
        raise _cannot_apply(folder, f"has the init_lora_weights {config.get('init_lora_weights')}")


def _peft_scale(config: ConfigFile, module: str, rank: int) -> float:
    try:
        patterns: dict[str, Any] = config.section("alpha_pattern")
        alpha = next(
            (v for key, v in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), config.get("lora_alpha", 8)
        )
    except re.error:
        raise config.invalid("alpha_pattern", config.get("alpha_pattern"), "regular expressions") from None
    return config.positive("lora_alpha", alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _tables(config: ConfigFile, headers: dict[str, Header], shapes: Shapes, model: str) -> dict[str, str]:
    """The adapter's own embedding and head.

    They are always used, because comparing them with quantized weights cannot show that they are unchanged.
    """
    found = {table[1]: name for name in headers if (table := _TABLE.fullmatch(_WRAPPERS.sub("", name)))}
    is_tied, trained = "lm_head.weight" not in shapes, config.get("modules_to_save")
    if trained and (is_tied or not found):
        raise _cannot_apply(config.path.parent, "sets modules_to_save")
    tables = {module: name for module, name in found.items() if f"{module}.weight" in shapes}
    for module, name in tables.items():
        if headers[name].shape != shapes[f"{module}.weight"]:
            raise _cannot_apply(config.path.parent, f"has a {module} of another size than {model} has")
    return tables


def read_adapter(folder: Path, shapes: Shapes, model: str) -> Adapter:
    if not (folder / CONFIG).exists():
        raise ModelError(f"{folder} has no {CONFIG}. Pass a LoRA adapter's folder.")
    config = ConfigFile(folder / CONFIG)
    _check_kind(config)
    file = folder / weights_file((path.name for path in folder.iterdir()), str(folder))[0]
    headers, pairs, modules = read_headers([file]), dict[str, dict[str, str]](), {}
    tables = _tables(config, headers, shapes, model)
    for name in headers:
        if name.endswith(_COPY_OF_THE_HEAD) or _TABLE.fullmatch(_WRAPPERS.sub("", name)):
            continue
        if not (found := _NAMES[file.name].fullmatch(_WRAPPERS.sub("", name))) or found[1].endswith("embed_tokens"):
            raise _cannot_apply(folder, f"holds the tensor {name}")
        pairs.setdefault(found[1], {})[found[2].lower()] = name
    for module, names in pairs.items():
        shape = shapes.get(f"{module}.weight", ())
        if module == "lm_head" and not shape:
            raise _cannot_apply(folder, f"changes lm_head, which {model} ties to its embedding")
        down, up = (
            headers[names[half]].shape[:: -1 if file.name == _MLX_LM else 1] if half in names else () for half in "ab"
        )
        if not is_matrix(shape) or len(down) != 2 or not down[0] or (down[1:], up) != (shape[1:], (shape[0], down[0])):
            raise ModelError(
                f"The adapter in {folder} was made for another model: its {module} does not fit {model}. "
                "Pass the model that it was trained on."
            )
        given = config.section("lora_parameters").get("scale")
        scale = (
            config.positive("lora_parameters.scale", given)
            if file.name == _MLX_LM
            else _peft_scale(config, module, down[0])
        )
        modules[module] = Lora(names["a"], names["b"], scale)
    if not modules:
        raise ModelError(f"{file} holds no tensors. Train or download the adapter again.")
    return Adapter(file, modules, tables)
