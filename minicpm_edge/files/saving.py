"""Writes that happen whole or not at all, and that replace only what is ours."""

import fcntl
import glob
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from minicpm_edge.errors import InputError
from minicpm_edge.files.text import MAX_JSON_BYTES, reason_of

_UNFINISHED = ".partial"
_LOCK_SECONDS = 10


def located(path: str | os.PathLike[str]) -> Path:
    """Resolves links, so that saving through a link keeps the link, and each file has one name."""
    try:
        return Path(os.path.realpath(os.path.expanduser(path)))
    except (ValueError, TypeError) as cause:
        raise InputError(f"Cannot write {path!r}: {cause}. Choose another path.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes our writers in a folder take turns. They go ahead if the disk has no locks, or if another program holds the
    lock.

    The folder itself is locked, because filelock would leave a file of ours among the user's.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            for _ in range(100 * _LOCK_SECONDS):
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.01)
        yield


def remove_unfinished(folder: Path, prefix: str = ".") -> None:
    """Removes the temporary files of writers that were killed. The caller holds the folder's lock."""
    for leftover in folder.glob(f"{glob.escape(prefix)}*{_UNFINISHED}"):
        with suppress(OSError):
            leftover.unlink()


def write_atomically(path: str | os.PathLike[str], data: str | bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, so that a crash leaves the old one or the new."""
    target = located(path)
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not a regular file. Choose another path.")
        handle, partial = tempfile.mkstemp(dir=target.parent, prefix=_prefix(target), suffix=_UNFINISHED)
        try:
            with os.fdopen(handle, "wb") as stream:
                stream.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)
                stream.flush()
                os.fchmod(handle, mode)
                os.fsync(handle)
            os.replace(partial, target)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as cause:
        raise InputError(f"Cannot write {path}: {reason_of(cause)}. Choose another path.") from None


def _prefix(target: Path) -> str:
    return f".{target.name[:50]}.minicpm-edge."


def present_bytes(path: str | os.PathLike[str]) -> bytes:
    """What a write would replace. Nothing of ours is larger than the part that is read."""
    target = located(path)
    try:
        if not target.is_file():
            return b""
        with target.open("rb") as file:
            return file.read(MAX_JSON_BYTES + 1)
    except OSError as cause:
        raise InputError(f"Cannot write {path}: {reason_of(cause)}. Choose another path.") from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """Gives what the file holds, which no other writer of ours changes until the block ends."""
    target = located(path)
    with locked(target.parent):
        remove_unfinished(target.parent, _prefix(target))
        yield present_bytes(path)


class Output:
    """A kind of file that we make, and so may replace."""

    def __init__(self, kind: str, is_ours: Callable[[bytes], bool], mode: int = 0o644) -> None:
        self._kind, self._is_ours, self._mode = kind, is_ours, mode

    def check(self, path: Path) -> None:
        """Call this before the work that would fill the file, so that a refusal comes early."""
        if not located(path).parent.is_dir():
            raise InputError(f"Cannot write {path}: its folder does not exist. Create it first.")
        self._check(path, present_bytes(path))

    def write(self, path: Path, data: str | bytes) -> None:
        with replacing(path) as present:
            self._check(path, present)
            write_atomically(path, data, self._mode)

    def _check(self, path: Path, present: bytes) -> None:
        if present and not self._is_ours(present):
            raise InputError(f"{path} exists and is not {self._kind}, so it is left alone. Choose another path.")
