"""Ties a child, and all that it starts, to this process: even to one that is killed."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# A shell beside the child reads a pipe that only we hold open, and when that ends it kills their process group.
_WATCH = 'exec 9<"$0"; (trap "" TERM; read _ <&9; kill -s KILL 0) </dev/null >/dev/null 2>&1 & exec "$@" 9<&-'


class Lifeline:
    """The child must be started in a session of its own, which also keeps the terminal's Ctrl-C from it."""

    def __init__(self) -> None:
        self._pipe: int | None = None

    @contextmanager
    def tying(self, command: Sequence[str]) -> Iterator[list[str]]:
        """Gives the command to run. The block ends once the child has answered."""
        with tempfile.TemporaryDirectory() as folder:
            os.mkfifo(path := os.path.join(folder, "lifeline"), 0o600)
            self._pipe = os.open(path, os.O_RDWR)
            yield ["/bin/sh", "-c", _WATCH, path, *command]

    def cut(self) -> None:
        if (pipe := self._pipe) is not None:
            self._pipe = None
            os.close(pipe)
