"""The flags that commands share, and the user's defaults for them. A flag wins over the file."""

import os
import tomllib
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import click
import platformdirs

from minicpm_edge import Engine, InputError
from minicpm_edge.cli.console import LoadDisplay
from minicpm_edge.files import read_text
from minicpm_edge.options import RULES, check_options, suggest

Command = TypeVar("Command", bound=Callable[..., Any])
APP = "minicpm-edge"

# Each name's type and help. The flag is the name with hyphens.
SOURCE: dict[str, tuple[Any, str]] = {
    "model": (str, "4bit (the default), 8bit, bf16, demo, a hub id or a folder."),
    "draft": (str, "auto (the default), none, a hub id or a folder."),
    "revision": (str, "A branch, tag or commit of the model."),
    "cache_dir": (str, "Where downloads go, in place of the Hugging Face cache."),
    "offline": (bool, "Never use the network."),
}
LOADING = SOURCE | {
    "precision": (click.Choice(["native", "float32"]), "Default: native on a GPU, float32 on a CPU."),
    "draft_bits": (click.Choice([4, 8, 16]), "Default: 4 with native, 16 with float32."),
    "max_context": (click.IntRange(2), "Default: 32768 tokens, or less where memory is short."),
    "cache_bytes": (click.IntRange(0), "Memory for keeping chats warm."),
}
ASKING: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "The most tokens in a reply, reasoning included."),
    "temperature": (float, "0 is greedy. Sampling defaults are the model's own."),
    "top_p": (float, "Sample from the tokens that hold this share of the probability."),
    "top_k": (int, "Sample from this many tokens; 0 for all."),
    "min_p": (float, "Drop tokens less likely than this share of the best."),
    "repetition_penalty": (float, "1 is none. Default while thinking: 1.05."),
    "seed": (int, "One seed gives one text."),
    "stop": (str, "End the answer before this text. May be repeated."),
    "think": (bool, "Reason before answering."),
    "think_budget": (int, "Close the reasoning after this many tokens."),
    "schedule": (click.Choice(["auto", "fixed", "off"]), "How to speculate. Default: auto."),
    "acceptance": (click.Choice(["coupled", "rejection"]), "How sampled guesses are judged. Default: coupled."),
}
SYSTEM = {"system": (str, "The system prompt.")}


def _check_flag(context: click.Context, flag: click.Parameter, value: Any) -> Any:
    if value is None or value == ():
        return None
    try:
        return RULES[flag.name].check(flag.opts[0], value) if flag.name in RULES else value
    except InputError as error:
        raise click.UsageError(str(error), context) from None


def flags(*groups: Mapping[str, tuple[Any, str]]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for name, (kind, text) in reversed([item for group in groups for item in group.items()]):
            flag = name.replace("_", "-")
            if kind is bool:
                option = click.option(f"--{flag}/--no-{flag}", default=None, help=text)
            else:
                option = click.option(f"--{flag}", type=kind, multiple=name == "stop", callback=_check_flag, help=text)
            command = option(command)
        return command

    return decorate


def config_path() -> Path:
    return Path(os.environ.get("MINICPM_EDGE_CONFIG") or platformdirs.user_config_path(APP) / "config.toml")


def _read_defaults(path: Path) -> dict[str, Any]:
    known = LOADING | ASKING | SYSTEM
    try:
        defaults = {key.replace("-", "_"): value for key, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as cause:
        raise InputError(f"{path} is not valid TOML: {cause}. Correct it, or remove it.") from None
    try:
        for name, value in defaults.items():
            if name not in known:
                raise InputError(f"there is no setting {name!r}. {suggest(name, known)}")
            kind = known[name][0]
            if name in RULES:
                check_options({name: value})
            elif isinstance(kind, click.ParamType):
                defaults[name] = kind.convert(str(value), None, None)
            elif not isinstance(value, kind):
                raise InputError(f"{name} must be {'true or false' if kind is bool else 'a quoted string'}.")
    except InputError as error:
        raise InputError(f"In {path}, {error}") from None
    except click.BadParameter as error:
        raise InputError(f"In {path}, {name} is wrong: {error.message}") from None
    return defaults


class Settings:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.flags = {name: value for name, value in given.items() if value is not None}
        path = config_path()
        defaults = _read_defaults(path) if path.exists() or os.environ.get("MINICPM_EDGE_CONFIG") else {}
        if self.flags.get("model", defaults.get("model")) != defaults.get("model"):
            # These belong to the file's own model.
            defaults = {
                name: value
                for name, value in defaults.items()
                if name not in ("revision", "draft") or (name, value) == ("draft", "none")
            }
        values = defaults | self.flags
        self.loading = {name: value for name, value in values.items() if name in LOADING}
        self.asking = {name: value for name, value in values.items() if name in ASKING}
        self.system: str | None = values.get("system")

    def load_engine(self) -> Engine:
        with closing(LoadDisplay()) as display:
            return Engine.load(**self.loading, progress=display)
