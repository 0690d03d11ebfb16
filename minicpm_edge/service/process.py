"""Only one service runs at a time.

It holds a lock while it lives, so the files that a killed one leaves cannot mislead anyone.
"""

import fcntl
import importlib
import os
import pkgutil
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from minicpm_edge.api.remote.address import check_private, service_folder, socket_path
from minicpm_edge.api.remote.connection import ServiceConnection
from minicpm_edge.errors import NoServiceError, ServiceError

# -P keeps the current folder off Python's path.
COMMAND = (sys.executable, "-P", "-m", "minicpm_edge", "service", "main")
_START_SECONDS, _STOP_SECONDS = 60, 15
_MAX_LOG_BYTES = 5_000_000


def log_path() -> Path:
    return service_folder() / "log"


def failure_path() -> Path:
    """A service that fails leaves its error here, for the command that started it."""
    return service_folder() / "failure"


def prepare_folders() -> None:
    for folder in (service_folder().parent, service_folder(), socket_path().parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in (service_folder(), socket_path().parent):
        check_private(folder)
    log_path().touch(0o600)


def rotate_log() -> None:
    """It copies and truncates the log, because launchd and systemd hold the file open."""
    with suppress(OSError):
        if log_path().stat().st_size > _MAX_LOG_BYTES:
            shutil.copy(log_path(), log_path().with_suffix(".old"))
            os.truncate(log_path(), 0)


def clear_log() -> None:
    for file in (log_path().with_suffix(".old"), failure_path()):
        file.unlink(missing_ok=True)
    with suppress(OSError):
        os.truncate(log_path(), 0)


def _until(holds: Callable[[], object], seconds: float) -> bool:
    end = time.monotonic() + seconds
    while not (held := holds()) and time.monotonic() < end:
        time.sleep(0.02)
    return bool(held)


def _takes(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def running_process() -> int | None:
    with suppress(FileNotFoundError), open(service_folder() / "lock") as lock:
        if not _takes(lock, fcntl.LOCK_SH):
            time.sleep(0.05)  # It may have taken the lock just now, and not yet written its process id.
            return int(lock.read() or 0) or None
    return None


class ServiceSocket:
    """The service's socket and its lock. Only the holder of the lock may remove or bind the socket."""

    def __init__(self, lock: IO[str]) -> None:
        self._lock = lock
        self._bind()

    def _bind(self) -> None:
        prepare_folders()
        socket_path().unlink(missing_ok=True)
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(socket_path()))
        socket_path().chmod(0o600)
        # It listens at once, so that a command that starts now waits for it, and does not load a model of its own.
        self.listener.listen()

    def _has_the_lock(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._lock.fileno()), os.stat(self._lock.name))
        return False

    def bind_if_lost(self) -> bool:
        """Binds a new socket if the old one was deleted, and returns whether it did."""
        if not self._has_the_lock():
            raise ServiceError(f"{self._lock.name} has been deleted, so no command could find the service. It ends.")
        if is_lost := not socket_path().is_socket():
            self._bind()
        return is_lost

    def close(self) -> None:
        self.listener.close()
        if self._has_the_lock():  # Or else the socket there may be another service's.
            socket_path().unlink(missing_ok=True)


@contextmanager
def as_the_service() -> Iterator[ServiceSocket | None]:
    """None if another process is the service."""
    prepare_folders()
    with open(service_folder() / "lock", "a") as lock:
        # A command that only checks the lock holds it for a moment.
        if not _until(lambda: _takes(lock, fcntl.LOCK_EX), 0.5):
            yield None
            return
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        with closing(ServiceSocket(lock)) as place:
            yield place


def import_everything() -> None:
    """Imports now what a request would import later.

    After an upgrade, those modules would not match the loaded ones.
    """
    for name in ("api", "runtime", "text", "checkpoint.hub"):
        package = importlib.import_module(f"minicpm_edge.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def _ask(call: str, **arguments: Any) -> Any:
    """None if no service is running. One whose socket was deleted binds a new one within a second."""
    end = time.monotonic() + _STOP_SECONDS
    while True:
        with suppress(NoServiceError), closing(ServiceConnection()) as connection:
            return connection.call(call, **arguments)
        if not (process := running_process()):
            return None
        if time.monotonic() > end:
            raise ServiceError(f"The service, process {process}, has no socket. Run `minicpm-edge service stop`.")


def status() -> dict[str, Any] | None:
    found: dict[str, Any] | None = _ask("status")
    return found


def spawn(flags: str) -> subprocess.Popen[bytes]:
    """The flags go through a pipe, since any user can read a command line, and they may hold a key."""
    with open(log_path(), "ab") as log:
        child = subprocess.Popen([*COMMAND, "-"], stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(flags.encode())
    return child


def wait_for_answer(has_ended: Callable[[], bool]) -> None:
    def answers() -> bool:
        with suppress(ServiceError), closing(ServiceConnection()):
            return True
        return has_ended()

    _until(answers, _START_SECONDS)


def wait_for_end() -> None:
    """Waits for a service that has stopped answering to exit, so that it has written down why."""
    _until(lambda: not running_process(), _STOP_SECONDS)


def delete_from_memory(file: Path | None, what: str) -> None:
    """Has a running service drop cached contexts. `Host._delete` explains `what`."""
    _ask("delete", file=file and str(file.resolve()), what=what)


def stop() -> bool:
    """Returns whether a service was running."""
    if not (process := running_process()):
        return False
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(process, ending)
            os.kill(process, signal.SIGCONT)
        if _until(lambda: running_process() != process, _STOP_SECONDS):
            return True
    raise ServiceError(f"The service, process {process}, does not end. Restart the machine.")
