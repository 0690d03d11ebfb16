"""A tool's call and its result on stderr, and the question whether it may run."""

import json
import os
import re
import select
import sys
import termios
from contextlib import suppress
from typing import Literal

from wcwidth import wcwidth

from minicpm_edge import ToolCall, ToolResult
from minicpm_edge.cli.console import printable, say

Permission = Literal["once", "always", "no"]
_ANSWERS: dict[str, Permission] = {
    **dict.fromkeys(("y", "yes", "o", "once"), "once"),
    **dict.fromkeys(("a", "always"), "always"),
    **dict.fromkeys(("", "n", "no"), "no"),
}
_RESULT_LINES, _RESULT_CHARACTERS = 6, 500
# Python calls these printable, and they draw nothing: fillers, variation selectors and the empty Braille cell.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U000e0100-\U000e01ef]"
)
_SPACES = re.compile(" {20,}")
_MARKS_ON_A_LETTER = 2


def _visible(text: str) -> str:
    shown, marks = [], 0
    for each in text:
        marks = marks + 1 if wcwidth(each) == 0 else 0
        is_seen = each.isprintable() and not _BLANK.match(each) and marks <= _MARKS_ON_A_LETTER
        shown.append(each if is_seen else json.dumps(each)[1:-1])
    return _SPACES.sub(lambda spaces: f"⟨{len(spaces[0]):,} spaces⟩", "".join(shown))


def _call_text(call: ToolCall) -> str:
    """Whole, and with nothing invisible in it, since this is what the user agrees to."""
    return "→ " + _visible(f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}")


def show_call(call: ToolCall) -> None:
    say(_call_text(call))


def show_result(result: ToolResult) -> None:
    """Each line is marked, so that none can pass for one of ours."""
    lines = result.text[:_RESULT_CHARACTERS].splitlines()[:_RESULT_LINES]
    if len("".join(lines)) < len("".join(result.text.splitlines())):
        cut = (
            f"; {result.characters_cut:,} more were cut, and the model does not get them"
            if result.characters_cut
            else ""
        )
        lines.append(f"… ({len(result.text):,} characters in all{cut})")
    say("\n".join(f"  │ {line}" for line in lines or ["(nothing)"]), dim=result.status == "ok")


def _read_answer(terminal: int, question: str) -> Permission:
    while True:
        termios.tcflush(terminal, termios.TCIFLUSH)  # What was typed ahead is no answer to this.
        print(printable(question), end="", file=sys.stderr, flush=True)
        while not select.select([terminal], [], [], 0.1)[0]:
            pass  # A signal that another thread received is handled only between waits.
        if not (typed := os.read(terminal, 1024)):
            say("")
        if answer := _ANSWERS.get(typed.decode(errors="replace").strip().lower()):
            return answer


def _pages(text: str, columns: int, rows: int) -> list[str]:
    """Each fills no more than so many rows, as the terminal wraps it."""
    pages, row, used = [list[str]()], 1, 0
    for each in text:
        if (used := used + (width := max(wcwidth(each), 0))) > columns:
            row, used = row + 1, width
        if row > rows:
            pages.append([])
            row = 1
        pages[-1].append(each)
    return list(map("".join, pages))


def _ask(terminal: int, call: ToolCall) -> Permission:
    """A call that is longer than the screen can be approved only after its last page."""
    question, size = (
        f"Run {_visible(call.name)}? [y] once, [a] always in this chat, [N] no: ",
        os.get_terminal_size(terminal),
    )
    columns, rows = size.columns or 80, size.lines or 24
    *pages, last = _pages(_call_text(call), columns, max(1, rows - 2 - len(question) // columns))
    for number, page in enumerate(pages, start=1):
        say(page)
        if _read_answer(terminal, f"That is page {number} of {len(pages) + 1}. [y] next page, [N] no: ") == "no":
            return "no"
    say(last)
    return _read_answer(terminal, question)


def ask_permission(call: ToolCall) -> Permission | None:
    """It shows the call. None if nobody is there to ask. Standard input is never asked, since it may be a document."""
    with suppress(OSError, termios.error), open("/dev/tty", "rb", buffering=0) as terminal:
        if sys.stderr.isatty() and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            before, typing = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
            typing[3] |= termios.ECHO | termios.ICANON
            termios.tcsetattr(terminal, termios.TCSANOW, typing)
            try:
                return _ask(terminal.fileno(), call)
            finally:
                termios.tcsetattr(terminal, termios.TCSANOW, before)
    show_call(call)
    return None
