"""Every place where the commands keep users' text: chats, runs, what was typed, prompt caches and unfinished files.

Listing, expiry and deletion all go through here. All of it is readable by its owner alone.
"""

import json
import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from minicpm_edge import Chat, InputError, ServiceError
from minicpm_edge.cli.console import say
from minicpm_edge.cli.settings import Settings
from minicpm_edge.errors import FileChangedError
from minicpm_edge.files.home import home
from minicpm_edge.files.saving import locked, remove_unfinished, replacing, write_atomically
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder, default_folder
from minicpm_edge.service.process import clear_log, delete_from_memory
from minicpm_edge.text.prompt.attachments import split_message
from minicpm_edge.text.prompt.call_order import for_template
from minicpm_edge.text.prompt.saved import read_chat

Kind = Literal["chats", "runs"]
KINDS: tuple[Kind, ...] = ("chats", "runs")
_RUNS_KEPT, _CHATS_RECALLED = 20, 500
_TYPED = ".typed"
_OF_THE_SERVER = "server"


def modified(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


def _read_typed(path: Path) -> list[str]:
    """Oldest first. If a file cannot be read, its lines just cannot be recalled."""
    from prompt_toolkit.history import FileHistory

    with suppress(OSError):
        return list(FileHistory(path).load_history_strings())[::-1]
    return []


def _as_typed(lines: Iterable[str]) -> bytes:
    """In prompt_toolkit's format."""
    return "".join("\n+" + line.replace("\n", "\n+") + "\n" for line in lines).encode(errors="replace")


def _folder_in(settings: Settings) -> Path:
    asked = settings.loading.get("prompt_cache", True)
    return default_folder() if isinstance(asked, bool) else Path(asked).expanduser().absolute()


class History:
    def __init__(self) -> None:
        self.home = home()
        self._cache_list = self.home / "prompt-caches.jsonl"
        # What was typed in all chats, from a release that kept it in one file. It is read, and never added to.
        self._typed_in_any = self.home / "typed.txt"
        self._warned = False

    def create(self, kind: Kind) -> None:
        try:
            for folder in (self.home, self.home / kind):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as cause:
            raise InputError(
                f"Chats cannot be saved in {self.home}: {cause.strerror}. Set MINICPM_EDGE_HOME, or pass --no-history."
            ) from None

    def newest_first(self, *kinds: Kind) -> list[Path]:
        return sorted(
            (path for kind in kinds for path in (self.home / kind).glob("[!.]*.json")), key=modified, reverse=True
        )

    def find(self, chat_id: str) -> Path:
        """The start of an id is enough."""
        found = [path for path in self.newest_first(*KINDS) if chat_id and path.stem.startswith(chat_id)]
        if len(found) != 1:
            how_many = "More than one chat has" if found else "No chat has"
            raise InputError(f"{how_many} the id {chat_id!r}. See `minicpm-edge --list` and `minicpm-edge run --list`.")
        return found[0]

    def to_resume(self, kind: Kind, last: bool, chat_id: str | None) -> Path | None:
        if chat_id is not None:
            return self.find(chat_id)
        if last and not self.newest_first(kind):
            raise InputError(f"There is no {kind[:-1]} to continue yet. Start one without --continue.")
        return self.newest_first(kind)[0] if last else None

    def save(self, chat: Chat, kind: Kind, path: Path | None) -> Path | None:
        """Returns the path. A full disk must not lose the answer, so a failure is only a warning."""
        try:
            self.create(kind)
            self._remove_unfinished()
            if path:
                with suppress(FileChangedError):  # Another terminal went on with it, so this one gets a copy.
                    chat.save(path)
                    return path
            chat.save(path := self.home / kind / f"{secrets.token_hex(4)}.json")
        except InputError as error:
            way_out = "; /save can put it elsewhere" if kind == "chats" else ""
            say(f"The chat was not saved to the history{way_out}. {error}", "yellow")
            return None
        for old in self.newest_first("runs")[_RUNS_KEPT:]:
            with suppress(ServiceError):  # A service that hangs must not lose the answer.
                delete_from_memory(old, "file")
            self._remove(old)
        return path

    def keep_typed(self, chat: Path, lines: Sequence[str]) -> None:
        if not chat.exists():  # It has been deleted from another terminal.
            return
        try:
            with open(chat.with_suffix(_TYPED), "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_as_typed(lines))
        except OSError as cause:
            if not self._warned:
                say(f"What you type is not being kept in {chat.parent}: {cause.strerror}.", "yellow")
            self._warned = True

    def typed(self) -> list[str]:
        """Oldest first."""
        latest = sorted((self.home / "chats").glob(f"*{_TYPED}"), key=modified)[-_CHATS_RECALLED:]
        return [line for file in (self._typed_in_any, *latest) for line in _read_typed(file)]

    def cache_for(self, settings: Settings, serving: bool = False) -> Path | None:
        """The folder for the prompt cache.

        HTTP clients get a separate one, so that they cannot probe it for the owner's text.
        """
        if not (settings.history and settings.loading.get("prompt_cache", not serving)):
            return None
        folder = _folder_in(settings)
        if folder != default_folder() and folder not in self._listed_caches():
            try:
                self.create("runs")
                with replacing(self._cache_list) as present:
                    write_atomically(self._cache_list, present + json.dumps(str(folder)).encode() + b"\n")
            except InputError as error:
                say(f"The prompt cache is off, since a deletion could not find it later. {error}", "yellow")
                return None
        return folder / _OF_THE_SERVER if serving else folder

    def _listed_caches(self) -> list[Path]:
        with suppress(OSError, ValueError, TypeError):
            return [Path(json.loads(line)) for line in self._cache_list.read_bytes().splitlines()]
        return []

    def caches(self, with_servers: bool = False) -> list[CacheFolder]:
        """The one that is configured now, and then every other that has been."""
        folders = list(dict.fromkeys([_folder_in(Settings({})), default_folder(), *self._listed_caches()]))
        servers = [folder / _OF_THE_SERVER for folder in folders] if with_servers else []
        return list(map(CacheFolder, folders + servers))

    def delete(self, path: Path) -> None:
        """It also deletes all cached prompts that no saved chat uses, which may be unsaved parts of this chat."""
        delete_from_memory(path, "unsaved")
        self._remove(path)
        for cache in self.caches():
            cache.forget_unsaved()
        self._remove_unfinished()

    def delete_all(self) -> None:
        self.clear_caches()
        clear_log()  # It holds text only with --log-prompts.
        for file in [*self.newest_first(*KINDS), *(self.home / "chats").glob(f"*{_TYPED}"), self._typed_in_any]:
            file.unlink(missing_ok=True)
        self._remove_unfinished()

    def clear_caches(self) -> None:
        delete_from_memory(None, "all")
        for cache in self.caches(with_servers=True):
            cache.remove(cache.names())

    def _remove(self, path: Path) -> None:
        """The chat itself goes last, so that a deletion that is cut short can be repeated."""
        for cache in self.caches():
            cache.forget(cache.owners_of(path))
        if path.parent.name == "chats" and self._typed_in_any.exists():
            self._keep_typed_of_others(path)
        for file in (path.with_suffix(_TYPED), path):
            file.unlink(missing_ok=True)

    def _keep_typed_of_others(self, deleted: Path) -> None:
        """The old shared file does not say which chat a line was typed in, so only the lines that another chat contains
        are kept.
        """
        held: set[str] = set()
        for path in self.newest_first("chats"):
            with suppress(InputError):
                messages = [] if path == deleted else for_template(read_chat(path).messages)
                held |= {split_message(message)[1] for message in messages if message["role"] == "user"}
        write_atomically(
            self._typed_in_any, _as_typed(line for line in _read_typed(self._typed_in_any) if line in held)
        )

    def _remove_unfinished(self) -> None:
        for folder in (self.home / kind for kind in KINDS):
            with locked(folder):
                remove_unfinished(folder)
        with locked(self.home):
            remove_unfinished(self.home, f".{self._typed_in_any.name}.")
