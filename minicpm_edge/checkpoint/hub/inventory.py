"""What the hub's cache holds of ours, and deleting it."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from minicpm_edge.checkpoint.catalog import DEMO_DRAFT, MINICPM5_DRAFT, TARGETS, draft_for
from minicpm_edge.checkpoint.configs import draft_config, read_config, target_config
from minicpm_edge.checkpoint.hub.cache import CachedRepo
from minicpm_edge.checkpoint.inspection import inspect
from minicpm_edge.errors import ModelError
from minicpm_edge.options import Name


@dataclass(frozen=True)
class CachedModel:
    repo: str
    kind: str  # model, draft or incomplete
    nbytes: int
    draft: str | None

    @property
    def name(self) -> str:
        return next((name for name, repo in TARGETS.items() if repo == self.repo), self.repo)


def _kind_and_draft(snapshot: Path) -> tuple[str, str | None]:
    file = read_config(snapshot)
    if file.is_draft:
        inspect(file, draft_config(file))
        return "draft", None
    draft = draft_for(inspect(file, target_config(file)).config)
    if not (snapshot / "tokenizer.json").exists():
        raise ModelError(f"{snapshot} has no tokenizer.json.")
    return "model", "built in" if draft == DEMO_DRAFT else draft


def cached_models(cache_dir: Name | None) -> list[CachedModel]:
    root, found = Path(cache_dir or constants.HF_HUB_CACHE).expanduser(), []
    for repo in scan_cache_dir(root).repos if root.is_dir() else ():
        kinds: list[tuple[str, str | None]] = (
            [("incomplete", None)] if repo.repo_id in (*TARGETS.values(), MINICPM5_DRAFT) else []
        )
        for revision in repo.revisions if repo.repo_type == "model" else ():
            with suppress(ModelError, OSError):
                kinds.append(_kind_and_draft(revision.snapshot_path))
        partial = sum(file.stat().st_size for file in repo.repo_path.glob("blobs/*.incomplete"))
        found += [CachedModel(repo.repo_id, kind, repo.size_on_disk + partial, draft) for kind, draft in kinds[-1:]]
    return sorted(found, key=lambda model: (model.kind != "model", model.name))


def remove_repo(name: str, cache_dir: Name | None) -> None:
    """Through the hub's own client, since a file from Xet is a link into a store that other repos share."""
    folder = CachedRepo(name, "main", cache_dir).path
    if not folder.is_dir():
        return
    cache = scan_cache_dir(folder.parent)
    commits: dict[bool, set[str]] = {True: set(), False: set()}  # by whether they are its own
    for repo in cache.repos:
        commits[repo.repo_path.name == folder.name] |= {revision.commit_hash for revision in repo.revisions}
    # The hub client finds revisions by commit, and a copy of the repo under another name has the same commits.
    if commits[True].isdisjoint(commits[False]):
        cache.delete_revisions(*commits[True]).execute()
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        raise ModelError(f"{folder} could not be deleted. Check its permissions.")
