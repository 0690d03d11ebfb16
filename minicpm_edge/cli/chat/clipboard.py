"""The system's clipboard."""

import base64
import os
import shutil
import subprocess
import sys

from minicpm_edge import InputError
from minicpm_edge.cli.console import is_terminal

_TOOLS = (("pbcopy",), ("wl-copy",), ("xclip", "-selection", "clipboard"))


def copy(text: str) -> str:
    """Copy text, and say how it went."""
    # pbcopy reads its input in the locale's encoding.
    environment = os.environ | {"LC_ALL": "en_US.UTF-8"}
    for tool in filter(lambda tool: shutil.which(tool[0]), _TOOLS):
        quiet = subprocess.DEVNULL
        if not subprocess.run(
            tool, input=text.encode(), stdout=quiet, stderr=quiet, env=environment, check=False
        ).returncode:
            return "Copied."
    if not is_terminal(sys.stderr):
        raise InputError("There is no clipboard here. Install wl-copy or xclip, or use /save.")
    print(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a", end="", file=sys.stderr, flush=True)
    return "Sent to the terminal's clipboard, if it allows that."
