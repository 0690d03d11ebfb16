"""Starting the service at login: a launchd agent on a Mac, and a systemd user unit on Linux."""

import json
import os
import platform
import plistlib
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from minicpm_edge.api.remote.address import service_folder
from minicpm_edge.errors import ServiceError
from minicpm_edge.files.saving import Output, present_bytes, write_atomically
from minicpm_edge.files.text import parse_json, read_text
from minicpm_edge.service.process import COMMAND, log_path, prepare_folders, stop

LABEL = "minicpm-edge"
FLAGS_VERSION = 1
_BOOTOUT_SECONDS = 10
_FILE = Output("one that `minicpm-edge service install` wrote", lambda data: b"minicpm_edge" in data)
# A login session has none of the shell's variables, so these are copied. Tokens and keys are not, because the file is
# not secret.
_FOLDERS = ("MINICPM_EDGE_HOME", "MINICPM_EDGE_CONFIG", "HF_HOME", "HF_HUB_CACHE")
_OTHERS = ("PATH", "HF_ENDPOINT", "HF_HUB_OFFLINE", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME")


def as_stored(flags: dict[str, Any]) -> str:
    return json.dumps({"version": FLAGS_VERSION, "flags": flags})


def _flags_file() -> Path:
    return service_folder() / "installed.json"


def from_stored(text: str, file: object) -> dict[str, Any]:
    return dict(parse_json(text, str(file), "Run `minicpm-edge service install` again.")["flags"])


def installed_flags() -> dict[str, Any]:
    return from_stored(read_text(_flags_file()), _flags_file()) if _flags_file().exists() else {}


def _environment() -> dict[str, str]:
    found = {name: os.environ[name] for name in (*_FOLDERS, *_OTHERS) if os.environ.get(name)}
    return {name: os.path.abspath(os.path.expanduser(v)) if name in _FOLDERS else v for name, v in found.items()}


def _run(*command: str, may_fail: bool = False) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        complaint = done.returncode and (done.stderr.strip() or f"exit code {done.returncode}")
    except (OSError, subprocess.TimeoutExpired) as cause:
        complaint = str(cause)
    if complaint and not may_fail:
        raise ServiceError(f"`{' '.join(command)}` failed: {complaint}. Use `minicpm-edge service start` instead.")


class _Launchd:
    def __init__(self) -> None:
        self.file, self._domain = Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist", f"gui/{os.getuid()}"

    def text(self, command: list[str]) -> bytes:
        agent = {
            "Label": LABEL,
            "ProgramArguments": command,
            "EnvironmentVariables": _environment(),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ProcessType": "Interactive",  # launchd throttles any other type of process, including its work on the GPU.
            "StandardOutPath": str(log_path()),
            "StandardErrorPath": str(log_path()),
        }
        return plistlib.dumps(agent)

    def enable(self) -> None:
        _run("launchctl", "enable", f"{self._domain}/{LABEL}")
        # After a bootout, launchd refuses the label until the old job has gone.
        end = time.monotonic() + _BOOTOUT_SECONDS
        while True:
            try:
                return _run("launchctl", "bootstrap", self._domain, str(self.file))
            except ServiceError:
                if time.monotonic() >= end:
                    raise
                time.sleep(0.5)

    def disable(self) -> None:
        _run("launchctl", "bootout", f"{self._domain}/{LABEL}", may_fail=True)


def _quoted(word: str) -> str:
    """systemd reads C's escapes, and expands % everywhere."""
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")


class _Systemd:
    def __init__(self) -> None:
        self.file = Path(
            os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user", f"{LABEL}.service"
        )

    def text(self, command: list[str]) -> bytes:
        program, *arguments = map(_quoted, command)
        lines = [
            "[Unit]\nDescription=minicpm-edge\n\n[Service]",
            f"ExecStart={program} {' '.join(arguments).replace('$', '$$')}",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in _environment().items()),
            "Restart=on-failure\nRestartSec=10",
            f"StandardOutput=append:{str(log_path()).replace('%', '%%')}",
            "\n[Install]\nWantedBy=default.target\n",
        ]
        return os.fsencode("\n".join(lines))

    def enable(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", "--now", self.file.name)

    def disable(self) -> None:
        _run("systemctl", "--user", "disable", "--now", self.file.name, may_fail=True)


def _manager() -> _Launchd | _Systemd:
    return _Launchd() if platform.system() == "Darwin" else _Systemd()


def is_installed() -> bool:
    return _manager().file.exists()


def _put_in_place(stored: str | bytes, text: bytes) -> None:
    write_atomically(_flags_file(), stored)
    _FILE.write(_manager().file, text)
    _manager().enable()


def install(flags: dict[str, Any]) -> Path:
    """It also starts the service. If that fails, the previous installation is restored."""
    manager = _manager()
    old_flags, old_text = present_bytes(_flags_file()), present_bytes(manager.file)
    uninstall()
    try:
        stop()
        prepare_folders()
        manager.file.parent.mkdir(parents=True, exist_ok=True)
        _put_in_place(as_stored(flags), manager.text([*COMMAND, str(_flags_file())]))
    except BaseException:
        uninstall()
        if old_text:
            with suppress(ServiceError):  # With its files back, it starts at the next login.
                _put_in_place(old_flags or as_stored({}), old_text)
        raise
    return manager.file


def uninstall() -> bool:
    """Whether it was installed."""
    if was_installed := (manager := _manager()).file.exists():
        _FILE.check(manager.file)
        manager.disable()
        manager.file.unlink()
    _flags_file().unlink(missing_ok=True)
    return was_installed
