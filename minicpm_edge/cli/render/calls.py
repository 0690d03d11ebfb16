"""A tool's call and its result on stderr, and the question whether it may run."""

import json
import os
import select
import sys
import termios
from contextlib import suppress
from typing import Literal

from minicpm_edge import ToolCall, ToolResult
from minicpm_edge.cli.console import printable, say

Leave = Literal["once", "always", "no"]
_ANSWERS: dict[str, Leave] = {
    **dict.fromkeys(("y", "yes", "o", "once"), "once"),
    **dict.fromkeys(("a", "always"), "always"),
    **dict.fromkeys(("", "n", "no"), "no"),
}
_RESULT_LINES, _RESULT_CHARACTERS = 6, 500


def show_call(call: ToolCall) -> None:
    """Whole, and with nothing invisible in it, since this is what the user agrees to."""
    spelled = f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}"
    say("→ " + "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in spelled))


def show_result(result: ToolResult) -> None:
    """Each line is marked, so that none can pass for one of ours."""
    lines = result.text[:_RESULT_CHARACTERS].splitlines()[:_RESULT_LINES]
    if len("".join(lines)) < len("".join(result.text.splitlines())):
        last = result.text.rpartition("\n")[2]
        lines.append(f"… {last}" if last.startswith("[Cut: ") else f"… ({len(result.text):,} characters in all)")
    say("\n".join(f"  │ {line}" for line in lines or ["(nothing)"]), dim=result.status == "ok")


def _read_answer(terminal: int, question: str) -> Leave:
    while True:
        termios.tcflush(terminal, termios.TCIFLUSH)  # What was typed ahead is no answer to this.
        print(printable(question), end="", file=sys.stderr, flush=True)
        while not select.select([terminal], [], [], 0.1)[0]:
            pass  # A signal that another thread received is handled only between waits.
        if not (typed := os.read(terminal, 1024)):
            say("")
        if answer := _ANSWERS.get(typed.decode(errors="replace").strip().lower()):
            return answer


def ask_leave(name: str) -> Leave | None:
    """None if nobody is there to ask. Standard input is never asked, since it may be a document."""
    with suppress(OSError, termios.error), open("/dev/tty", "rb", buffering=0) as terminal:
        if not sys.stderr.isatty() or os.tcgetpgrp(terminal.fileno()) != os.getpgrp():
            return None
        before, typing = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
        typing[3] |= termios.ECHO | termios.ICANON
        termios.tcsetattr(terminal, termios.TCSANOW, typing)
        try:
            return _read_answer(terminal.fileno(), f"Run {name}? [y] once, [a] always in this chat, [N] no: ")
        finally:
            termios.tcsetattr(terminal, termios.TCSANOW, before)
    return None
