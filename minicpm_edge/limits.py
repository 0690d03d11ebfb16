"""The size limits. Whatever a caller or a file gives is checked against them before it is copied or rendered."""

from collections.abc import Mapping
from typing import Any

from minicpm_edge.errors import InputError

MAX_NESTING = 100
# For one message, one option or one settings file.
MAX_VALUES = 200_000
MAX_OPTION_CHARACTERS = 4_000_000
# Text of more characters than this for each token of context is refused, or left out, without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32


def measure(value: Any, what: str, most_values: int = MAX_VALUES) -> int:
    """Roughly how many characters a value holds. It goes level by level, so a cycle is refused as too deep."""
    characters, count, level = 0, 0, [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str | bytes):
                characters += len(item) + 1
            elif isinstance(item, list | tuple | Mapping):
                count += len(item)
                if count > most_values:
                    raise InputError(f"{what} holds more than {most_values:,} values. Pass a part of it.")
                inner += [*item, *item.values()] if isinstance(item, Mapping) else item
            else:
                characters += 2
        if not inner:
            return characters
        level = inner
    raise InputError(f"{what} is nested more than {MAX_NESTING} deep, or holds itself. Flatten it.")


def check_option_size(value: Any, name: str) -> None:
    if (characters := measure(value, name)) > MAX_OPTION_CHARACTERS:
        raise InputError(
            f"{name} has {characters:,} characters, and the limit is {MAX_OPTION_CHARACTERS:,}. Shorten it."
        )
