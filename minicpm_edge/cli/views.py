"""A reply's events on a terminal, or as plain text."""

import sys
from collections.abc import Sequence
from typing import Protocol, TextIO

from minicpm_edge import Event, Notice, Reasoning, Text
from minicpm_edge.cli.console import console, is_terminal, printable, say


class View(Protocol):
    def show(self, events: Sequence[Event]) -> None: ...

    def close(self) -> None: ...


class PlainView:
    """The answer to stdout as it was written, and all else to stderr."""

    def __init__(self) -> None:
        self._open: TextIO | None = None  # the stream whose last line is unfinished

    def show(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Text):
                self._write(sys.stdout, event.text)
            elif isinstance(event, Reasoning):
                self._write(sys.stderr, event.text)
            elif isinstance(event, Notice):
                self.close()
                say(event.text, "yellow")

    def _write(self, stream: TextIO, text: str) -> None:
        if self._open is not stream:
            self.close()
        # A pipe often ends at a terminal, as with tee.
        stream.write(printable(text))
        stream.flush()
        self._open = None if text.endswith("\n") else stream

    def close(self) -> None:
        if self._open:
            print(file=self._open, flush=True)
            self._open = None


def open_view() -> View:
    if not is_terminal(sys.stdout):
        return PlainView()
    from minicpm_edge.cli.terminal_view import TerminalView

    return TerminalView(console(sys.stdout))
