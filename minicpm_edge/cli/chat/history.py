"""Past chats in the user's data folder, readable by them alone."""

import os
import secrets
from datetime import datetime
from pathlib import Path

import platformdirs

from minicpm_edge import InputError
from minicpm_edge.cli.settings import APP
from minicpm_edge.text.messages import for_template
from minicpm_edge.text.saved import load_messages


class History:
    def __init__(self) -> None:
        self.home = Path(os.environ.get("MINICPM_EDGE_HOME") or platformdirs.user_data_path(APP))
        self._chats = self.home / "chats"
        self.typed = self.home / "typed.txt"

    def create(self) -> None:
        try:
            for folder in (self.home, self._chats):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.typed.touch(mode=0o600)
        except OSError as cause:
            raise InputError(
                f"Chats cannot be saved in {self.home}: {cause.strerror}. Set MINICPM_EDGE_HOME, or pass --no-history."
            ) from None

    def new_path(self) -> Path:
        return self._chats / f"{secrets.token_hex(4)}.json"

    def newest_first(self) -> list[Path]:
        return sorted(self._chats.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def find(self, chat_id: str) -> Path:
        """The start of an id is enough."""
        found = [path for path in self.newest_first() if chat_id and path.stem.startswith(chat_id)]
        if len(found) != 1:
            how_many = "More than one chat has" if found else "No chat has"
            raise InputError(f"{how_many} the id {chat_id!r}. See `minicpm-edge --list`.")
        return found[0]


def describe(path: Path) -> str:
    when = datetime.fromtimestamp(path.stat().st_mtime).strftime("%Y-%m-%d %H:%M")
    try:
        questions = [message["content"] for message in for_template(load_messages(path)) if message["role"] == "user"]
    except InputError:
        return f"{path.stem}  {when}  (cannot be read)"
    title = " ".join(questions[0][:200].split())[:40] if questions else ""
    return f"{path.stem}  {when}  {len(questions):3} turn{' ' if len(questions) == 1 else 's'}  {title}"
