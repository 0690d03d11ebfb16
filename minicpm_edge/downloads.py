"""A model's files, for an app that manages them. Nothing is loaded."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from minicpm_edge.errors import DownloadError, InputError, ModelError
from minicpm_edge.events import Progress
from minicpm_edge.options import SOURCE, Name, ResolvedOptions, check_options, suggest

if TYPE_CHECKING:
    from minicpm_edge.checkpoint.pair import Pair
    from minicpm_edge.checkpoint.sources import HubSettings


def _silent(step: Progress) -> None:
    pass


class ModelFiles:
    """A model and its draft, named as for `Engine.load`."""

    def __init__(
        self, model: Name = "8bit", *, draft: Name = "auto", revision: str | None = None, cache_dir: Name | None = None
    ) -> None:
        given = {"model": model, "draft": draft, "revision": revision, "cache_dir": cache_dir}
        self._wanted = ResolvedOptions(SOURCE, check_options(given, SOURCE))

    def _hub(self, offline: bool = False) -> "HubSettings":
        from minicpm_edge.checkpoint.sources import HubSettings

        return HubSettings(cache_dir=self._wanted.cache_dir, offline=offline)

    def _pair(self, hub: "HubSettings", report: Callable[[Progress], object] = _silent) -> "Pair":
        from minicpm_edge.checkpoint.pair import fetch_pair

        return fetch_pair(self._wanted.model, self._wanted.draft, self._wanted.revision, hub, report)

    def is_downloaded(self) -> bool:
        """Whether the model would load without a network. This check uses no network either."""
        try:
            return self._pair(self._hub(offline=True)).target_source.is_whole
        except (DownloadError, ModelError):
            return False

    def size(self) -> int:
        """The bytes of the model and its draft. It asks the hub, unless both are downloaded."""
        from minicpm_edge.checkpoint.pair import size_of_pair
        from minicpm_edge.checkpoint.sources import HubSettings

        wanted = self._wanted.model, self._wanted.draft, self._wanted.revision
        if self.is_downloaded():
            return size_of_pair(*wanted, self._hub(offline=True))
        # This downloads the configs, and merely asking for a size should leave nothing behind.
        with tempfile.TemporaryDirectory() as scratch:
            return size_of_pair(*wanted, HubSettings(cache_dir=scratch))

    def fetch(self, *, progress: Callable[[Progress], object] | None = None) -> None:
        """Download what is missing, and then check it all. `progress` may abort by raising."""
        self._pair(self._hub(), progress or _silent)

    def remove(self) -> None:
        """Delete every revision of the model. Its draft is deleted too, unless another downloaded model uses it."""
        from minicpm_edge.checkpoint.catalog import TARGETS
        from minicpm_edge.checkpoint.hub.inventory import cached_models, remove_repo

        model, draft, cache_dir = self._wanted.model, self._wanted.draft, self._wanted.cache_dir
        if model not in TARGETS and os.path.exists(Path(model).expanduser()):
            raise InputError(f"{model} is your own folder, not a download, so it is left alone. Delete it yourself.")
        if "/" not in (repo := TARGETS.get(model, str(model))):
            raise InputError(f"{model!r} is not a model's name or a hub id. {suggest(repo, TARGETS)}")
        drafts = {found.repo: found.draft for found in cached_models(cache_dir)}
        own = drafts.pop(repo, None)
        remove_repo(repo, cache_dir)
        if (draft := own if draft == "auto" else draft) not in (None, "none", *drafts.values()):
            remove_repo(str(draft), cache_dir)
