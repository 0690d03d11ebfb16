"""The system's clipboard."""

import base64
import sys
from contextlib import suppress

from minicpm_edge import InputError
from minicpm_edge.cli.console import is_terminal


def copy(text: str) -> str:
    """Copy text, and say how it went. Over SSH there is only the terminal's own clipboard."""
    import pyperclip

    with suppress(pyperclip.PyperclipException, OSError):
        pyperclip.copy(text)
        return "Copied."
    if not is_terminal(sys.stderr):
        raise InputError("There is no clipboard here. Install wl-copy or xclip, or use /save.")
    print(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a", end="", file=sys.stderr, flush=True)
    return "Sent to the terminal's clipboard, if it allows that."
