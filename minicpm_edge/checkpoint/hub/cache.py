"""A repo in the Hugging Face cache, read by its documented layout.

The library's own lookups import its HTTP client, which would add a quarter of a second to every start.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from minicpm_edge.checkpoint.safetensors import shard_names
from minicpm_edge.errors import ModelError
from minicpm_edge.files.saving import write_atomically


class CachedRepo:
    def __init__(self, repo: str, revision: str, cache_dir: str | os.PathLike[str] | None) -> None:
        self.root = Path(os.path.expanduser(cache_dir or constants.HF_HUB_CACHE))
        self.path = self.root / f"models--{repo.replace('/', '--')}"
        self._ref = self.path / "refs" / revision
        self.commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else None
        if self.commit is None and self._ref.is_file():
            self.commit = self._ref.read_text().strip()

    @property
    def folder(self) -> Path:
        return self.path / "snapshots" / str(self.commit)

    def _absence_mark(self, file: str) -> Path:
        return self.path / ".no_exist" / str(self.commit) / file

    def unaccounted(self, files: tuple[str, ...]) -> list[str]:
        """The files that are neither here nor known to be absent from the repo."""
        return [file for file in files if not (self.folder / file).exists() and not self._absence_mark(file).exists()]

    def missing(
        self, required: tuple[str, ...], weights: Callable[[Path, list[str], str], list[str]] = shard_names
    ) -> str | None:
        """Why this copy cannot be used, if it cannot."""
        if not self.folder.is_dir():
            return "It is not in the cache."
        for file in required:
            if not (self.folder / file).exists():
                return f"Its cached copy lacks {file}."
        try:
            listing = [str(file.relative_to(self.folder)) for file in self.folder.rglob("*")]
            for file in weights(self.folder, listing, str(self.folder)):
                if not (self.folder / file).exists():
                    return f"Its cached copy lacks {file}."
        except ModelError:
            return "Its cached copy is incomplete: it has no usable list of weight files."
        return None

    def remove_abandoned(self) -> None:
        """Removes the partial files of killed downloads. A download that is still running holds its blob's lock."""
        from filelock import FileLock

        for partial in self.path.glob("blobs/*.incomplete"):
            lock = self.root / ".locks" / self.path.name / f"{partial.name.partition('.')[0]}.lock"
            with suppress(OSError), FileLock(lock, blocking=False):
                partial.unlink()

    def seal(self, absent: list[str]) -> None:
        """Points the revision at this commit.

        This is done last, so an interrupted download never replaces a complete one.
        """
        for file in absent:
            self._absence_mark(file).parent.mkdir(parents=True, exist_ok=True)
            self._absence_mark(file).touch()
        if self._ref.name != self.commit:
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._ref, str(self.commit), mode=0o644)
