"""Whether the service has the model, and the settings, that a command asks for."""

import os
from collections.abc import Mapping
from typing import Any

from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.errors import Error, ServiceError
from minicpm_edge.options import LOADING, ResolvedOptions
from minicpm_edge.runtime.session import LocalSession

# These options decide which model answers, so a command that omits one asks for its default. Other options are compared
# only if they are given.
_IDENTITY = ("model", "revision", "adapter")


def _canonical(name: str, value: Any) -> Any:
    """Both sides give a folder by its whole path."""
    if isinstance(value, str) and os.path.isabs(value):
        return os.path.realpath(value)
    return TARGETS.get(value, value) if name == "model" else (value or "main") if name == "revision" else value


def _check(wanted: Mapping[str, Any], own: Mapping[str, Any], names: list[str]) -> None:
    for name in names:
        asked, has = (options.get(name, LOADING[name].default) for options in (wanted, own))
        if _canonical(name, asked) != _canonical(name, has):
            way_out = f' (to use it, pass `{name}="{has}"`)' if has else ""
            raise ServiceError(f"The service's {name} is {has or 'unset'}, not {asked or 'unset'}{way_out}.")


def check_identity(wanted: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """This needs no loaded model, so a command never waits for the download of a model that it did not ask for."""
    _check(wanted, own, list(_IDENTITY))


def check_settings(wanted: Mapping[str, Any], own: Mapping[str, Any], session: LocalSession) -> None:
    settled = {name: getattr(session.info, name) for name in ("precision", "max_context", "cache_bytes")}
    _check(wanted, {**own, **settled}, [name for name in wanted if name != "offline"])
    if files_changed(own, session):
        raise ServiceError(
            "The model's files have changed since the service loaded them. `minicpm-edge service start` loads them."
        )


def files_changed(own: Mapping[str, Any], session: LocalSession) -> bool:
    """Whether loading now would give another model: a name leads to another folder, or a file there has changed."""
    options = ResolvedOptions(LOADING, own)
    hub = HubSettings(cache_dir=options.cache_dir, offline=True)
    try:
        now = fetch_pair(options.model, options.draft, options.revision, hub, lambda step: None, options.adapter)
        return not session.has_loaded(now)
    except (Error, OSError):
        return True
