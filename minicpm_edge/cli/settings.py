"""The flags that commands share, and the user's defaults for them. A flag wins over the file."""

import os
import tomllib
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import platformdirs

from minicpm_edge import Engine, InputError
from minicpm_edge.api.engine import open_session
from minicpm_edge.cli.console import LoadDisplay
from minicpm_edge.files import read_text
from minicpm_edge.options import ASKING, LOADING, SYSTEM, Option, suggest

if TYPE_CHECKING:
    from minicpm_edge.runtime.session import Session

Command = TypeVar("Command", bound=Callable[..., Any])
APP = "minicpm-edge"


def flag_type(option: Option) -> Any:
    spelling = option.rule.spelling
    if isinstance(spelling, tuple):
        return click.Choice(spelling)
    return click.types.convert_type(str if spelling is list else spelling)


def with_flags(declared: Mapping[str, Option]) -> dict[str, Option]:
    return {name: option for name, option in declared.items() if option.rule.spelling}


SETTABLE = with_flags(ASKING)


def _flag(name: str, option: Option) -> Callable[[Command], Command]:
    flag = "--" + name.replace("_", "-")

    def check(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None or value == () else option.rule.check(flag, value)
        except InputError as error:
            raise click.UsageError(str(error), context) from None

    if option.rule.spelling is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=option.help)
    repeated = option.rule.spelling is list
    return click.option(flag, type=flag_type(option), multiple=repeated, callback=check, help=option.help)


def flags(*groups: Mapping[str, Option]) -> Callable[[Command], Command]:
    """A flag for each of these options: its name, with hyphens."""

    def decorate(command: Command) -> Command:
        for name, option in reversed([item for group in groups for item in with_flags(group).items()]):
            command = _flag(name, option)(command)
        return command

    return decorate


def config_path() -> Path:
    return Path(os.environ.get("MINICPM_EDGE_CONFIG") or platformdirs.user_config_path(APP) / "config.toml")


def _read_defaults(path: Path) -> dict[str, Any]:
    known = with_flags(LOADING | ASKING | SYSTEM)
    try:
        defaults = {key.replace("-", "_"): value for key, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as cause:
        raise InputError(f"{path} is not valid TOML: {cause}. Correct it, or remove it.") from None
    try:
        for name, value in defaults.items():
            if name not in known:
                raise InputError(f"there is no setting {name!r}. {suggest(name, known)}")
            if name in LOADING and known[name].rule.spelling not in (str, bool):
                value = flag_type(known[name]).convert(str(value), None, None)  # A number may be in quotes.
            defaults[name] = known[name].rule.check(name, value)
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

    def open_session(self) -> "Session":
        """For the commands that measure, and so need more than the public API."""
        with closing(LoadDisplay()) as display:
            return open_session(self.loading, display)
