"""The cache's files: their size, who has used them, and which go first. No MLX, and no lock.

Every file appears by a rename and may vanish at any moment, so any number of processes can share the folder.
"""

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

import platformdirs

BLOCK = ".safetensors"
_CLAIM, _CHAT, _PARTIAL = ".claim", ".chat", ".partial"
# The folder may be one that holds other things too.
_OURS = re.compile(r"[0-9a-f]{16,32}(-[0-9a-f]{1,32})?\.(safetensors|claim|chat|partial)")
_DISK_TO_SPARE = 3_000_000_000
_MAX_RECORDS = 2000


def default_folder() -> Path:
    home = os.environ.get("MINICPM_EDGE_HOME")
    return (Path(home) if home else platformdirs.user_cache_path("minicpm-edge")) / "prompt-cache"


def _chat_key(path: str | os.PathLike[str]) -> str:
    return hashlib.blake2b(os.fsencode(os.path.realpath(os.path.expanduser(path))), digest_size=8).hexdigest()


def _holder(name: str) -> str:
    """The owner that a record belongs to, or the process that is writing a partial file."""
    return name.partition(".")[0].rpartition("-")[2]


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


class CacheFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self, suffix: str = "") -> list[str]:
        try:
            return [name for name in os.listdir(self.path) if name.endswith(suffix) and _OURS.fullmatch(name)]
        except OSError:
            return []

    def _oldest_first(self, names: Iterable[str]) -> list[tuple[int, int, str]]:
        found = []
        for name in names:
            with suppress(OSError):
                status = (self.path / name).stat()
                found.append((status.st_mtime_ns, status.st_size, name))
        return sorted(found)

    def size(self) -> int:
        return sum(size for _, size, _ in self._oldest_first(self.names()))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                (self.path / name).unlink()

    def write(self, name: str, data: bytes) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self.path / f"{secrets.token_hex(8)}-{os.getpid():x}{_PARTIAL}"
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            partial.replace(self.path / name)
        finally:
            self.remove([partial.name])

    def touch(self, chain: list[str]) -> None:
        """Marks a chain as used.

        A block is useless without those before it, so the earlier ones get the later times.
        """
        now = time.time_ns()
        for index, name in enumerate(chain):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now, now - 1000 * index))

    def evict(self, needed: int, budget: int, spared: Set[str]) -> int:
        """Removes the least recently used blocks until `needed` more bytes fit, and returns the bytes that are now
        free.
        """
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._remove_unfinished()
        names = self.names()
        if len(records := [name for name in names if name.endswith((_CLAIM, _CHAT))]) > _MAX_RECORDS:
            self._drop_old_records(records)
        files = self._oldest_first(names)
        free = min(budget - sum(size for _, size, _ in files), shutil.disk_usage(self.path).free - _DISK_TO_SPARE)
        for _, size, name in files:
            if free < needed and name.endswith(BLOCK) and name not in spared:
                self.remove([name])
                free += size
        return free

    def _drop_old_records(self, records: list[str]) -> None:
        """Also removes the blocks that only those records claim, because no deletion could find them afterwards."""
        old = [name for _, _, name in self._oldest_first(records)[: _MAX_RECORDS // 4]]
        self.forget({_holder(name) for name in old})

    def _claimed(self, owner: str) -> set[str]:
        try:
            return set(filter(_OURS.fullmatch, (self.path / f"{owner}{_CLAIM}").read_text("ascii", "replace").split()))
        except OSError:
            return set()

    def claim(self, owner: str, blocks: Iterable[str]) -> None:
        kept = self._claimed(owner) & set(self.names(BLOCK))
        self.write(f"{owner}{_CLAIM}", "\n".join(sorted({*kept, *blocks})).encode())

    def link(self, owner: str, chat: str | os.PathLike[str]) -> None:
        """Records that this owner's chat is saved in that file, if the owner has any blocks here."""
        with suppress(OSError):
            (self.path / f"{owner}{_CLAIM}").stat()
            self.write(f"{_chat_key(chat)}-{owner}{_CHAT}", b"")

    def owners_of(self, chat: str | os.PathLike[str]) -> set[str]:
        key = _chat_key(chat)
        return {_holder(name) for name in self.names(_CHAT) if name.startswith(key)}

    def forget(self, owners: set[str]) -> None:
        """Deletes the blocks that these owners used, except those that another saved chat uses too."""
        self._remove_unless_saved(set[str]().union(*map(self._claimed, owners)), owners)

    def forget_chat(self, owner: str, files: Iterable[str]) -> None:
        """Forgets a chat, and other chats that were opened from the same files."""
        self.forget({owner}.union(*map(self.owners_of, files)))

    def forget_unsaved(self) -> None:
        """Delete all that no saved chat uses."""
        saved = set(map(_holder, self.names(_CHAT)))
        self._remove_unless_saved(set(self.names(BLOCK)), set(map(_holder, self.names(_CLAIM))) - saved)

    def _remove_unless_saved(self, blocks: set[str], owners: set[str]) -> None:
        saved = set(map(_holder, self.names(_CHAT))) - owners
        self.remove(blocks.difference(*map(self._claimed, saved)))
        self.remove(name for name in self.names() if _holder(name) in owners)
        self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        self.remove(name for name in self.names(_PARTIAL) if not _is_alive(int(_holder(name), 16)))
