"""Where a model's files are, or will be once they are fetched."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from minicpm_edge.checkpoint import adapters, gguf_files
from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.checkpoint.safetensors import INDEX, shard_names
from minicpm_edge.errors import DownloadError, ForeignFormatError, InputError, ModelError, NotCachedError
from minicpm_edge.events import Progress
from minicpm_edge.files.sizes import human_size
from minicpm_edge.options import suggest

if TYPE_CHECKING:
    from minicpm_edge.checkpoint.hub.cache import CachedRepo

ProgressCallback = Callable[[Progress], object]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class FileList:
    """The files of a repo that are needed."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    rare: tuple[str, ...] = ()  # a cached copy that lacks these does not cause another request
    # finds the weight files from a folder, its listing and its name
    weights: Callable[[Path, list[str], str], list[str]] = shard_names


TARGET_FILES = FileList(
    ("config.json", "tokenizer.json"),
    ("tokenizer_config.json", "generation_config.json", "chat_template.jinja"),
    ("special_tokens_map.json", "added_tokens.json", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
)
TEXT_FILES = ("tokenizer.json", *TARGET_FILES.optional, *TARGET_FILES.rare)
DRAFT_FILES = FileList(("config.json",))
ADAPTER_FILES = FileList((adapters.CONFIG,), weights=lambda folder, listing, name: adapters.weights_file(listing, name))


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    cache_dir: str | os.PathLike[str] | None = None
    offline: bool = False
    refresh: bool = False  # ask the hub even when a whole copy is cached
    tell: Callable[[str], object] = lambda notice: None  # tells the user that the hub has asked us to wait

    def telling(self, report: ProgressCallback) -> "HubSettings":
        return replace(self, tell=lambda notice: report(Progress("notice", notice)))


class ModelSource:
    """A folder. Its config.json can be read at once, and the rest after `fetch`."""

    def __init__(self, name: str, folder: Path, revision: str | None = None, notice: str | None = None) -> None:
        # It is absolute, because it may be read again after the current folder has changed.
        self.name, self.folder, self.revision = name, folder.absolute(), revision
        self.is_whole = True
        self.notice = notice  # what to tell the user before `fetch`

    def fetch(self, report: ProgressCallback) -> None:
        pass

    def size(self) -> int:
        """Its bytes once it is fetched."""
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())


class Download(ModelSource):
    def __init__(self, repo: str, revision: str, cached: "CachedRepo", wanted: FileList, hub: HubSettings) -> None:
        from minicpm_edge.checkpoint.hub.client import Hub

        self._hub, self._cached = Hub(repo, cached.root, hub.tell), cached
        self._commit, listing = self._hub.listing(revision)
        if not re.fullmatch("[0-9a-f]{40}", self._commit):
            raise DownloadError(f"Could not download {repo}: the hub named no commit for it. Check HF_ENDPOINT.")
        cached.commit = self._commit
        super().__init__(repo, cached.folder, self._commit)
        for file in ("config.json", INDEX):
            if file in listing:
                self._hub.download(file, self._commit)
        shards = wanted.weights(self.folder, list(listing), repo)
        # Raised only by `fetch`, since the config may show a better reason: a draft has no tokenizer.
        self._lacking = next((file for file in (*wanted.required, *shards) if file not in listing), None)
        self._absent = [file for file in wanted.optional if file not in listing]
        # The weights come last, so that a copy with all its weights has everything else too.
        files = [file for file in (*wanted.required, *wanted.optional, *wanted.rare, *shards) if file in listing]
        missing = [file for file in files if not (self.folder / file).exists()]
        self._sizes = {file: listing[file] or self._hub.size(file, self._commit) for file in missing}
        if missing:
            self.notice = f"Fetching {repo} ({human_size(sum(self._sizes.values()))}) into {cached.path}"

    def size(self) -> int:
        return super().size() + sum(size for file, size in self._sizes.items() if not (self.folder / file).exists())

    def fetch(self, report: ProgressCallback) -> None:
        from minicpm_edge.checkpoint.hub.client import explained

        if self._lacking:
            raise ModelError(f"The repo {self.name} lacks {self._lacking}. Use a complete copy of the model.")
        self._cached.remove_abandoned()
        total, done = sum(self._sizes.values()), 0
        existing = next(folder for folder in (self._cached.root, *self._cached.root.parents) if folder.exists())
        if total and total > (free := shutil.disk_usage(existing).free):
            raise DownloadError(
                f"Could not download {self.name}: it needs {human_size(total)}, and the disk that holds "
                f"{self._cached.root} has {human_size(free)} free. Free some space, or set HF_HOME to another disk."
            )

        def advance(received: int) -> None:
            report(Progress("download", self.name, min(done + received, total), total))

        for file, size in self._sizes.items():
            self._hub.download(file, self._commit, advance)
            done += size
            advance(0)
        with explained(self.name, self._cached.root):
            self._cached.seal(self._absent)


def _within_cache(path: Path) -> Path:
    """The model's folder, from a file in it or from any folder above it in the hub's cache."""
    if os.path.isfile(path) and path.suffix in (".json", ".safetensors") and (path.parent / "config.json").exists():
        return path.parent
    repo = path.parent if path.name == "snapshots" else path
    if not os.path.isdir(repo / "snapshots") or os.path.exists(repo / "config.json"):
        return path
    main = repo / "refs" / "main"
    snapshots = sorted((repo / "snapshots").glob("*/config.json"), key=lambda file: file.lstat().st_mtime)
    named = [file for file in snapshots if main.is_file() and file.parent.name == main.read_text().strip()]
    return (named or snapshots)[-1].parent if snapshots else path


def locate(
    name: str | os.PathLike[str], wanted: FileList, hub: HubSettings, revision: str | None = None
) -> ModelSource:
    """A string is one of our names first, then a folder that exists, then a hub id."""
    if isinstance(name, str) and name in TARGETS:
        return _on_hub(TARGETS[name], revision or "main", wanted, hub)
    path = _within_cache(Path(os.path.expanduser(name)))
    if str(name) and os.path.isdir(path):
        if revision:
            raise InputError(f"{name} is a folder, which has no revisions. Leave out the revision.")
        return ModelSource(str(name), path)
    if os.path.isfile(path):
        if gguf_files.is_gguf(path):
            raise ForeignFormatError(name, "GGUF")
        raise ModelError(f"{name} is a file. Pass the folder that holds the model: {path.parent}")
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return _on_hub(name, revision or "main", wanted, hub)
    if isinstance(name, str) and (name.startswith(gguf_files.OLLAMA) or _HUB_ID.fullmatch(name.rpartition(":")[0])):
        raise ForeignFormatError(name, "GGUF")
    if isinstance(name, str) and "/" not in name:
        raise ModelError(f"{name!r} is not a model's name, a hub id or a folder. {suggest(name, TARGETS)}")
    raise ModelError(f"The folder {name} does not exist. Check the path.")


def is_cached(name: str, hub: HubSettings, revision: str | None = None) -> bool:
    """Whether the model with this name of ours, or this hub id, can be loaded with no network."""
    from minicpm_edge.checkpoint.hub.cache import CachedRepo

    repo = TARGETS.get(name, name)
    return bool(_HUB_ID.fullmatch(repo)) and not CachedRepo(repo, revision or "main", hub.cache_dir).missing(
        TARGET_FILES.required
    )


def _on_hub(repo: str, revision: str, wanted: FileList, hub: HubSettings) -> ModelSource:
    from huggingface_hub import constants

    from minicpm_edge.checkpoint.hub.cache import CachedRepo

    if ".." in revision or revision.startswith("/"):
        raise InputError(f"{revision!r} is not a revision. Pass a branch, a tag or a commit.")
    cached = CachedRepo(repo, revision, hub.cache_dir)
    missing, unknown = cached.missing(wanted.required, wanted.weights), cached.unaccounted(wanted.optional)
    if unknown == ["chat_template.jinja"] and _has_inline_template(cached.folder):
        unknown = []
    local = ModelSource(repo, cached.folder, cached.commit)
    if not (missing or unknown or hub.refresh):
        return local
    if hub.offline or constants.HF_HUB_OFFLINE:
        if missing:
            raise NotCachedError(
                f"{repo} cannot be loaded offline. {missing} Run `minicpm-edge pull` with a network, "
                "and without `offline` or HF_HUB_OFFLINE.",
                repo,
            )
    else:
        try:
            return Download(repo, revision, cached, wanted, hub)
        except DownloadError:
            if missing or hub.refresh:
                raise
    if unknown:
        # This is another tool's copy, which may be complete. Only the hub knows whether the repo has these files.
        local.is_whole = "chat_template.jinja" not in unknown
        local.notice = f"The cached {repo} has no {' or '.join(unknown)}. Run `minicpm-edge pull` to complete it."
    return local


def _has_inline_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return config.exists() and b'"chat_template"' in config.read_bytes()
