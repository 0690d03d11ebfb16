"""A file on its way to a reader, and the notices that several readers give."""

from collections.abc import Callable
from typing import NamedTuple

HIDDEN_TEXT = "hidden text was left out."
TRACKED_CHANGES = "there are tracked changes that have not been accepted. They are marked in the text."


class File(NamedTuple):
    data: bytes
    name: str
    encoding: str | None = None
    pages: str | None = None
    # Called with a sentence for each kind of thing that was not read. The caller puts the file's name before it.
    tell: Callable[[str], object] = lambda notice: None
