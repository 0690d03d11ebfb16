"""A converted folder appears whole or not at all."""

import fcntl
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from minicpm_edge.checkpoint.configs import CONVERSION_RECORD, CONVERSION_VERSION, ConfigFile
from minicpm_edge.checkpoint.safetensors import INDEX
from minicpm_edge.checkpoint.sources import TEXT_FILES, ModelSource
from minicpm_edge.errors import InputError, ModelError
from minicpm_edge.files.sizes import human_size
from minicpm_edge.version import __version__

LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_MORE_TEMPLATES = "additional_chat_templates"
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
# The config takes its real name last, so a folder that is still being written never loads.
_PENDING_CONFIG = "config.pending"
_SPARE_BYTES = 50_000_000


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in ("quantization", "quantization_config")}


def _mark(file: Path) -> int:
    """Enough to tell whether a file was edited or replaced. Weights are too large to hash."""
    return file.stat().st_size if file.suffix == ".safetensors" else zlib.crc32(file.read_bytes())


def _files_in(folder: Path) -> list[str]:
    """A subfolder counts as one file, unless we create it too. The files that Finder leaves do not count."""
    found = [*folder.iterdir(), *folder.glob(f"{_MORE_TEMPLATES}/*")]
    kept = (file for file in found if file.name != _MORE_TEMPLATES and not file.name.startswith((".DS_Store", "._")))
    return sorted(str(file.relative_to(folder)) for file in kept)


def _foreign_part(folder: Path) -> str | None:
    """Why the folder is not as one of our conversions left it."""
    files = _files_in(folder)
    try:
        record = ConfigFile(folder / CONVERSION_RECORD).values
    except ModelError:
        record = {}
    if files and not record.keys() >= {"format_version", "converter"}:
        return "is not a folder that minicpm-edge converted"
    for name in (name for name in files if name != CONVERSION_RECORD):
        if isinstance(marks := record.get("files"), dict):
            ours = name in marks and marks[name] == _mark(folder / name)
        else:  # A record may have no list.
            ours = name in ("config.json", INDEX, *TEXT_FILES, *LICENCES) or bool(_SHARD.fullmatch(name))
        if not ours:
            return f"holds {name}, which was added or changed after the conversion"
    return None


class Staging:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def copy(self, source: Path, names: Iterable[str]) -> None:
        for name in names:
            if (source / name).is_file():
                shutil.copyfile(source / name, self.folder / name)

    def write_config(self, values: dict[str, Any]) -> ConfigFile:
        # These point at code, which we neither copy nor run.
        kept = {key: value for key, value in values.items() if key not in ("auto_map", "_name_or_path")}
        self._write(_PENDING_CONFIG, kept)
        return ConfigFile(self.folder / _PENDING_CONFIG)

    def write_record(self, source: ModelSource, settings: dict[str, Any], report: dict[str, Any]) -> None:
        """A folder is recorded by its name alone, since the result may be published."""
        name = (
            source.folder.resolve().name
            if not source.revision and os.path.isdir(os.path.expanduser(source.name))
            else source.name
        )
        record: dict[str, Any] = {"source": name, "revision": source.revision, "settings": settings, "report": report}
        record["files"] = {
            name.replace(_PENDING_CONFIG, "config.json"): _mark(self.folder / name) for name in _files_in(self.folder)
        }
        self._write(CONVERSION_RECORD, {"format_version": CONVERSION_VERSION, "converter": __version__, **record})

    def _write(self, name: str, values: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def check_destination(out: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    if not out.exists():
        return
    for kept in (*inputs, Path.cwd(), Path.home()):
        # It compares files and not names, because a Mac's disk ignores case.
        if any(folder.exists() and folder.samefile(out) for folder in (kept.resolve(), *kept.resolve().parents)):
            raise InputError(f"{out} is or holds {kept}, which is never replaced. Choose another output folder.")
    if not out.is_dir():
        raise InputError(f"{out} is a file. Choose a folder for the output.")
    if why := _foreign_part(out):
        raise InputError(f"{out} {why}, so it is never replaced. Choose a new folder, such as {out}-new.")
    if not force:
        raise InputError(f"{out} already exists. Choose another folder, or pass --force to replace it.")


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def _locked(folder: Path, out: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another conversion is writing {out}. Wait for it, or choose another folder.") from None
        yield
    finally:
        os.close(handle)


@contextmanager
def staged(out: Path, force: bool, size: int) -> Iterator[Staging]:
    out = out.resolve()
    work = out.with_name(f".{out.name}.partial")
    new, old = work / "new", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    with _locked(work, out):
        if old.exists() and not out.exists():
            old.rename(out)  # The last run was killed between its two renames.
        try:
            for leftover in filter(Path.exists, (new, old)):
                shutil.rmtree(leftover)
            if size + _SPARE_BYTES > (free := shutil.disk_usage(work).free):
                raise InputError(
                    f"{out} needs {human_size(size + _SPARE_BYTES)}, and its disk has {human_size(free)} free. "
                    "Free some space, or choose another disk."
                )
            new.mkdir()
            yield Staging(new)
            for file in new.rglob("*"):
                _sync(file)
            check_destination(out, force)
            if out.exists():
                out.rename(old)
            (new / _PENDING_CONFIG).rename(new / "config.json")
            new.rename(out)
        finally:
            if old.exists() and not out.exists():
                old.rename(out)
            for folder in (new, old):
                shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                work.rmdir()
