"""The user's settings: `config.toml`, then what a resumed chat was using, then the flags. The later wins."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from minicpm_edge import Engine, InputError
from minicpm_edge.api.engine import open_session
from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.cli.console import LoadDisplay
from minicpm_edge.cli.flags import from_text, with_flags
from minicpm_edge.files import read_text
from minicpm_edge.limits import measure
from minicpm_edge.options import ASKING, HOLDING, LOADING, SYSTEM, suggest

if TYPE_CHECKING:
    from minicpm_edge.runtime.session import Session

APP = "minicpm-edge"
_KNOWN = with_flags(LOADING | ASKING | SYSTEM)
_OF_THE_MODEL = ("revision", "draft", "adapter")
# A saved chat remembers what it ran on, and not where this machine keeps things.
_REMEMBERED = ("model", *_OF_THE_MODEL, "precision", "draft_bits", "max_context")
_MAX_SETTINGS_BYTES = 1_000_000


def config_path() -> Path:
    return Path(os.environ.get("MINICPM_EDGE_CONFIG") or platformdirs.user_config_path(APP) / "config.toml")


def _checked(values: Mapping[str, Any], where: object) -> dict[str, Any]:
    measure(values, str(where))
    checked = {}
    try:
        for key, value in values.items():
            if (name := key.replace("-", "_")) not in _KNOWN:
                raise InputError(f"there is no setting {name!r}. {suggest(name, _KNOWN)}")
            # A file's name may stand for what it holds, and a size may be in quotes.
            spelled = name in ("schema", "grammar") or (name in LOADING and _KNOWN[name].rule.spelling is not bool)
            checked[name] = (
                from_text(name, value) if spelled and isinstance(value, str) else _KNOWN[name].rule.check(name, value)
            )
    except InputError as error:
        raise InputError(f"In {where}, {error}") from None
    return checked


def _read_defaults() -> dict[str, Any]:
    path = config_path()
    if not (path.exists() or os.environ.get("MINICPM_EDGE_CONFIG")):
        return {}
    try:
        return _checked(tomllib.loads(read_text(path, _MAX_SETTINGS_BYTES)), path)
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{path} is not valid TOML: {cause}. Correct it, or remove it.") from None


def _overridden(values: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    if "model" in later and _located(later["model"]) != _located(values.get("model")):
        values = {name: v for name, v in values.items() if name not in _OF_THE_MODEL or (name, v) == ("draft", "none")}
    if later.keys() & HOLDING:
        values = {name: v for name, v in values.items() if name not in HOLDING}
    return values | later


def _located(name: Any) -> Any:
    """A folder by its whole path, so that it is found from anywhere."""
    is_folder = (
        isinstance(name, str) and name not in (*TARGETS, "auto", "none") and os.path.isdir(os.path.expanduser(name))
    )
    return os.path.abspath(os.path.expanduser(name)) if is_folder else name


class Settings:
    def __init__(self, given: Mapping[str, Any], remembered: Mapping[str, Any] | None = None) -> None:
        self.flags = {name: value for name, value in given.items() if value is not None}
        values = _read_defaults()
        if remembered:
            values = _overridden(values, _checked(remembered, "the saved chat"))
        values = _overridden(values, self.flags)
        self.loading = {name: value for name, value in values.items() if name in LOADING}
        self.asking = {name: value for name, value in values.items() if name in ASKING}
        self.system: str | None = values.get("system")

    def use_prompt_cache(self, may_write: bool) -> None:
        """It is on for the commands that answer."""
        self.loading["prompt_cache"] = may_write and self.loading.get("prompt_cache", True)

    def to_remember(self) -> dict[str, Any]:
        loading = {"model": LOADING["model"].default} | self.loading
        return {
            name: value if name == "revision" else _located(value)
            for name, value in loading.items()
            if name in _REMEMBERED
        } | self.asking

    def load_engine(self) -> Engine:
        with closing(LoadDisplay()) as display:
            return Engine.load(**self.loading, progress=display)

    def open_session(self) -> "Session":
        """For the commands that measure, and so need more than the public API, and nothing warm from earlier runs."""
        with closing(LoadDisplay()) as display:
            return open_session(self.loading | {"prompt_cache": False}, display)
