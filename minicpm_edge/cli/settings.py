"""The user's settings: `config.toml`, then what a resumed chat was using, then the flags. The later wins."""

import os
from collections.abc import Callable, Mapping, Set
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from minicpm_edge import DownloadError, Engine, InputError, Progress, ServiceError
from minicpm_edge.api.engine import open_session
from minicpm_edge.api.remote.address import socket_path
from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.cli.console import LoadDisplay
from minicpm_edge.cli.flags import DECLARED, from_text, with_flags
from minicpm_edge.errors import NoServiceError
from minicpm_edge.files.home import APP
from minicpm_edge.files.text import read_text
from minicpm_edge.limits import measure
from minicpm_edge.options import CONSTRAINTS, LOADING, REQUEST, SERVING, ResolvedOptions, suggest

if TYPE_CHECKING:
    from minicpm_edge.checkpoint.pair import Pair
    from minicpm_edge.checkpoint.sources import HubSettings
    from minicpm_edge.runtime.session import Session

_KNOWN = with_flags(DECLARED)
_OF_THE_MODEL = ("revision", "draft", "adapter")
# A saved chat remembers what it ran on, and not where this machine keeps things.
_REMEMBERED = ("model", *_OF_THE_MODEL, "precision", "draft_bits", "max_context")
_SPELLED = {"schema", "grammar", "system", *(name for name in LOADING if _KNOWN[name].rule.flag_type is not bool)}
_MAX_SETTINGS_BYTES = 1_000_000


def config_path() -> Path:
    return Path(os.environ.get("MINICPM_EDGE_CONFIG") or platformdirs.user_config_path(APP) / "config.toml")


def _checked(values: Mapping[str, Any], where: object, spelled: Set[str] = frozenset()) -> dict[str, Any]:
    """The settings in `spelled` are read as their flags are: a file's name stands for what it holds."""
    measure(values, str(where))
    checked = {}
    try:
        for key, value in values.items():
            name = key.replace("-", "_")
            if name == "no_history":
                name, value = "history", not _KNOWN["history"].rule.check(key, value)
            if name not in _KNOWN:
                raise InputError(f"there is no setting {name!r}. {suggest(name, _KNOWN)}")
            as_a_flag = name in spelled and isinstance(value, str)
            checked[name] = from_text(name, value) if as_a_flag else _KNOWN[name].rule.check(name, value)
    except InputError as error:
        raise InputError(f"In {where}, {error}") from None
    return checked


def _read_defaults() -> dict[str, Any]:
    path = config_path()
    if not (path.exists() or os.environ.get("MINICPM_EDGE_CONFIG")):
        return {}
    import tomllib

    try:
        return _checked(tomllib.loads(read_text(path, _MAX_SETTINGS_BYTES)), path, _SPELLED)
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{path} is not valid TOML: {cause}. Correct it, or remove it.") from None


def _overridden(values: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    if "model" in later and _located(later["model"]) != _located(values.get("model")):
        values = {name: v for name, v in values.items() if name not in _OF_THE_MODEL or (name, v) == ("draft", "none")}
    if later.keys() & CONSTRAINTS:
        values = {name: v for name, v in values.items() if name not in CONSTRAINTS}
    return values | later


def _located(name: Any) -> Any:
    """A folder by its whole path, so that it is found from anywhere."""
    is_folder = (
        isinstance(name, str) and name not in (*TARGETS, "auto", "none") and os.path.isdir(os.path.expanduser(name))
    )
    return os.path.abspath(os.path.expanduser(name)) if is_folder else name


def with_whole_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    folder = values.get("cache_dir")
    whole = {name: _located(values[name]) for name in values.keys() & {"model", "draft", "adapter"}}
    return {**values, **whole} | ({"cache_dir": os.path.abspath(os.path.expanduser(folder))} if folder else {})


def _names(values: Mapping[str, Any]) -> list[Any]:
    return [_located(values.get(name, LOADING[name].default)) for name in ("model", *_OF_THE_MODEL)]


class Settings:
    def __init__(
        self, given: Mapping[str, Any], remembered: Mapping[str, Any] | None = None, trusted: bool = True
    ) -> None:
        """A chat that is not `trusted` may be someone else's, and can name only a model that is already here."""
        self.flags = {name: value for name, value in given.items() if value is not None}
        defaults = _read_defaults()
        kept = {name: value for name, value in (remembered or {}).items() if name in (*_REMEMBERED, *REQUEST)}
        values = _overridden(_overridden(defaults, _checked(kept, "the saved chat")), self.flags)
        self.loading = {name: value for name, value in values.items() if name in LOADING}
        self.request = {name: value for name, value in values.items() if name in REQUEST}
        self.serving = {name: value for name, value in values.items() if name in SERVING}
        self.system: str | None = values.get("system")
        self.encoding: str | None = values.get("encoding")
        self.history: bool = values.get("history", True)
        self._may_not_fetch = not trusted and _names(values) != _names(_overridden(defaults, self.flags))

    def hub(self, refresh: bool = False) -> "HubSettings":
        from minicpm_edge.checkpoint.sources import HubSettings

        cache_dir, offline = self.loading.get("cache_dir"), self.loading.get("offline", False)
        return HubSettings(cache_dir=cache_dir, offline=offline, refresh=refresh)

    def to_remember(self) -> dict[str, Any]:
        loading = {"model": LOADING["model"].default} | self.loading
        return {
            name: value if name == "revision" else _located(value)
            for name, value in loading.items()
            if name in _REMEMBERED
        } | self.request

    def located_loading(self) -> dict[str, Any]:
        """As the service and its clients compare them."""
        return with_whole_paths({name: value for name, value in self.loading.items() if name != "prompt_cache"})

    def load_engine(self) -> Engine:
        with closing(LoadDisplay()) as display:
            return self.engine(display)

    def engine(self, report: Callable[[Progress], object]) -> Engine:
        """On the service, if one is running that fits."""
        if os.path.exists(socket_path()):
            from minicpm_edge.api.remote.session import RemoteSession

            try:
                return Engine(
                    RemoteSession(self.located_loading(), self.loading.get("prompt_cache"), not self.history, report)
                )
            except NoServiceError:
                pass
            except ServiceError as error:
                report(Progress("notice", f"{error} This command loads its own model."))
        options = self.loading | {"offline": True} if self._may_not_fetch else self.loading
        try:
            return Engine.load(**options, progress=report)
        except DownloadError as error:
            if not self._may_not_fetch:
                raise
            raise DownloadError(
                f"{str(error).partition('. ')[0]}, and a chat's file starts no download. "
                "Fetch it with `minicpm-edge pull`, or pass --model."
            ) from None

    def fetch(self, refresh: bool = False) -> "Pair":
        from minicpm_edge.checkpoint.pair import fetch_pair

        wanted = ResolvedOptions(LOADING, self.loading)
        with closing(LoadDisplay()) as display:
            return fetch_pair(wanted.model, wanted.draft, wanted.revision, self.hub(refresh), display, wanted.adapter)

    def open_session(self) -> "Session":
        """For the commands that measure, and so need more than the public API, and nothing warm from earlier runs."""
        with closing(LoadDisplay()) as display:
            return open_session(self.loading | {"prompt_cache": False}, display)
