"""The command in a pipe, and in a real pseudo-terminal behind a terminal emulator."""

import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from unittest import mock

import pexpect
import pyte

from minicpm_edge.cli.main import commands

COMMAND = [sys.executable, "-P", "-m", "minicpm_edge"]
ENTER, CTRL_C, CTRL_D, CTRL_R, UP, TAB, BACKSPACE = "\r", "\x03", "\x04", "\x12", "\x1b[A", "\t", "\x7f"


def run(*arguments, code=0, stdin=b"", command=COMMAND):
    done = subprocess.run([*command, *map(str, arguments)], input=stdin, capture_output=True, timeout=800)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


class Terminal:
    def __init__(self, command, rows=24, columns=80):
        self.screen = pyte.HistoryScreen(columns, rows, history=100_000)
        self._emulator, self.raw = pyte.ByteStream(self.screen), b""
        environment = os.environ | {"TERM": "xterm-256color"}
        for name in ("COLUMNS", "LINES"):
            environment.pop(name, None)
        self.child = pexpect.spawn(command[0], list(map(str, command[1:])), dimensions=(rows, columns), env=environment)
        self.child.delaybeforesend = None
        self.screen.write_process_input = self.child.send

    @property
    def lines(self):
        """The scrollback, then the screen."""
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(self.screen.lines))]
        return ["".join(row[x].data for x in range(self.screen.columns)).rstrip() for row in rows]

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    def cell_of(self, text):
        row = next(y for y, line in enumerate(self.screen.display) if text in line)
        return self.screen.buffer[row][self.screen.display[row].index(text)]

    def until(self, wanted):
        holds, deadline = wanted if callable(wanted) else lambda: wanted in self.text, time.monotonic() + 90
        while not holds():
            assert time.monotonic() < deadline, self.text[-3000:]
            assert self._read() or holds(), self.text[-3000:]

    def _read(self):
        try:
            data = self.child.read_nonblocking(65536, 0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._emulator.feed(data)
        return True

    def at_prompt(self):
        self.until(lambda: self.text.endswith("\n>>>"))

    def enter(self, keys):
        """Type a line, and give what is printed before the next prompt."""
        self.at_prompt()
        before = len(self.text.split("\n"))
        self.child.send(keys + ENTER)
        self.until(lambda: len(self.text.split("\n")) > before and self.text.endswith("\n>>>"))
        return "\n".join(self.text.split("\n")[before:-1])

    def exit_code(self):
        self.until(lambda: not self._read())
        self.child.close()
        assert b"Traceback" not in self.raw
        return self.child.exitstatus


def invoke(*arguments, stdin=b""):
    """In this process, which is many times quicker. It gives stdout, and an error of ours is raised."""
    with tempfile.TemporaryFile("w+") as piped, mock.patch("sys.stdin", piped), redirect_stdout(io.StringIO()) as out:
        piped.buffer.write(stdin)
        piped.seek(0)
        commands.main(list(map(str, arguments)), standalone_mode=False)
    return out.getvalue()


def until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    """One that nobody has reaped has ended too."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")
