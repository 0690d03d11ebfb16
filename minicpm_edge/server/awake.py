"""Keeps a Mac from idle sleep. No other system has `caffeinate`."""

import os
import shutil
import subprocess
from contextlib import suppress


class Awake:
    def __init__(self) -> None:
        self._program = shutil.which("caffeinate", path=f"{os.environ.get('PATH', '')}:/usr/bin")
        self._holder: subprocess.Popen[bytes] | None = None

    def hold(self) -> None:
        if self._program and not self._holder:
            with suppress(OSError):  # With -w, it ends when we do, however that happens.
                self._holder = subprocess.Popen([self._program, "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL)

    def release(self) -> None:
        if self._holder:
            self._holder.kill()
            self._holder.wait()
        self._holder = None
