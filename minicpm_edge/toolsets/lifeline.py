"""Ends a tool's process and all its descendants, even if we have been killed. They are first asked, and then forced.

This file is also the watcher program that does so after we are killed. So it imports nothing from the package.
"""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

_GRACE_SECONDS = 3.0
_MAX_LINE_BYTES = 200_000_000
# The watcher reads a pipe that only we hold open. A bundled app has no Python, so there a shell kills the child's
# process group.
_WATCH = 'read _; "$@" || kill -s KILL -- "-$0"'


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _family(leader: int, variable: str, known: Iterable[psutil.Process] = ()) -> set[psutil.Process]:
    """Processes in the leader's session, those that inherited its environment variable, and their descendants."""
    found, children = set(filter(_is_alive, known)), dict[int, list[psutil.Process]]()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            children.setdefault((process := psutil.Process(pid)).ppid(), []).append(process)
            if os.getsid(pid) == leader or variable in process.environ():
                found.add(process)
    waiting = list(found)
    while waiting:
        waiting += (new := children.pop(waiting.pop().pid, []))
        found.update(new)
    return set(filter(_is_alive, found))


async def _wait(processes: Iterable[psutil.Process], seconds: float) -> None:
    end = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < end:
        await asyncio.sleep(0.02)


def _signal(processes: Iterable[psutil.Process], *signals: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for each in signals:
                process.send_signal(each)


async def _end(leader: int, variable: str, ask: Callable[[], object], patience: float) -> None:
    """The leader has `patience` seconds to end by itself, once it is asked."""
    family = _family(leader, variable)  # They are listed before any of them ends, because orphans are harder to find.
    ask()
    await _wait([process for process in family if process.pid == leader], patience)
    _signal(family := _family(leader, variable, family), signal.SIGTERM, signal.SIGCONT)
    await _wait(family, _GRACE_SECONDS)
    end = time.monotonic() + _GRACE_SECONDS
    while family and (family := _family(leader, variable, family)) and time.monotonic() < end:
        _signal(family, signal.SIGKILL)
        await _wait(family, 0.5)


class Lifeline:
    def __init__(self) -> None:
        self._variable = f"MINICPM_EDGE_TOOL_{secrets.token_hex(8)}"
        self._child: asyncio.subprocess.Process | None = None
        self._watcher: subprocess.Popen[bytes] | None = None
        _LIFELINES.add(self)

    @property
    def has_died(self) -> bool:
        return self._child is not None and self._child.returncode is not None

    async def start(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[str], folder: str | None = None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Starts the process in a session of its own, so the terminal's Ctrl-C does not reach it."""
        self._child = child = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=folder,
            env={**environment, self._variable: "1"},
            start_new_session=True,
            limit=_MAX_LINE_BYTES,
        )
        python = "false" if getattr(sys, "frozen", False) else sys.executable
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, str(child.pid), python, "-P", __file__, str(child.pid), self._variable],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert child.stdout and child.stdin
        return child.stdout, child.stdin

    async def end(self, patience: float) -> None:
        """Closes its input. After `patience` seconds all get SIGTERM, and a little later SIGKILL."""
        if child := self._child:
            assert child.stdin
            await _end(child.pid, self._variable, child.stdin.close, patience)
            with suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), 1)
        if self._watcher:
            with self._watcher:
                self._watcher.kill()
        self._child = self._watcher = None

    def let_go(self) -> None:
        """Closes the pipes in a fork of the app.

        The fork would otherwise hold the watcher's pipe open after we have gone.
        """
        if self._watcher and self._watcher.stdin:
            self._watcher.stdin.close()


_LIFELINES = weakref.WeakSet[Lifeline]()


def _let_all_go() -> None:
    for lifeline in list(_LIFELINES):
        lifeline.let_go()


os.register_at_fork(after_in_child=_let_all_go)

if __name__ == "__main__":
    asyncio.run(_end(int(sys.argv[1]), sys.argv[2], lambda: None, 0))
