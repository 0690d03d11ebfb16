"""Whose a context is."""

import secrets
from dataclasses import dataclass, field

from minicpm_edge.text.window import Window


@dataclass(eq=False)
class Owner:
    """A chat, as the runtime knows it. It is not the chat itself, which a warm context would then keep alive."""

    window: Window = field(default_factory=Window)
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    files: list[str] = field(default_factory=list)  # where it is saved, so that deleting one can find what it used

    def is_same_chat(self, other: "Owner") -> bool:
        return other is self or not set(self.files).isdisjoint(other.files)
