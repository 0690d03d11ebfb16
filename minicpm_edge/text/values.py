"""Values that JSON, and a tokenizer, can carry."""

import json
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NoReturn

from minicpm_edge.limits import measure

_SURROGATE = re.compile("[\ud800-\udfff]")
# Python will not print a whole number of many more digits.
_MAX_DIGITS = 4000


def valid_text(text: str) -> str:
    """Half an emoji becomes U+FFFD, and two halves become a whole."""
    return (
        text
        if text.isascii() or not _SURROGATE.search(text)
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def exactly(message: Any) -> Any:
    """A form for exact comparison.

    Python treats `True`, `1` and `1.0` as equal, but a prompt writes each differently.
    """
    plain = isinstance(message, dict) and all(isinstance(value, str) for value in message.values())
    return message if plain else repr(message)


def as_data(value: Any, what: str) -> Any:
    """A copy within the limits, in which the client packages' objects have become dicts."""

    def convert(item: Any) -> Any:
        if isinstance(item, str):
            return item
        if isinstance(item, Mapping):
            return {key: convert(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(convert, item))
        if hasattr(item, "model_dump") and not isinstance(item, type):
            dumped = item.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
            measure(dumped, what)
            return dumped
        return item

    measure(value, what)
    return convert(value)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _number(literal: str) -> float | int:
    """A number that is too large for a float becomes an int. Python would make it infinite."""
    if math.isfinite(number := float(literal)):
        return number
    if len(literal.lower().partition("e")[2]) > 6 or Decimal(literal).adjusted() > _MAX_DIGITS:
        _refuse(literal[:20])
    return int(Decimal(literal))


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse, parse_float=_number)
