"""Files as part of a message."""

import os
import re

from minicpm_edge.files import read_text


def attachment(path: str) -> str:
    text = read_text(path).lstrip("\n").rstrip()
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{os.path.basename(path)}:\n{fence}\n{text}\n{fence}"


def compose(*parts: str) -> str:
    """The material first and the question last, where the model heeds it best."""
    return "\n\n".join(part for part in parts if part.strip())
