"""Where a JSON schema holds other schemas."""

from collections.abc import Iterator
from typing import Any

from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.arguments import resolve

_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_DEFINITIONS = ("$defs", "definitions")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SINGLE = ("items", "additionalItems", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
KEYWORDS = {*_BY_NAME, *_LISTS, *_SINGLE, "uniqueItems", "dependentRequired"}


def pointer(place: str, *steps: object) -> str:
    return "/".join([place, *(str(step).replace("~", "~0").replace("/", "~1").replace("%", "%25") for step in steps)])


def parts(schema: Any, place: str, by_name: tuple[str, ...] = _BY_NAME) -> Iterator[tuple[str, Any]]:
    """The schemas directly inside this one, each with its JSON pointer."""
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in by_name and isinstance(value, dict):
            yield from ((pointer(place, keyword, name), part) for name, part in value.items())
        elif keyword in _LISTS and isinstance(value, list):
            yield from ((pointer(place, keyword, index), part) for index, part in enumerate(value))
        elif keyword in _SINGLE or keyword.startswith("unevaluated"):
            yield pointer(place, keyword), value


def everywhere(schema: Any, place: str = "#") -> Iterator[tuple[str, Schema]]:
    """Every schema inside this one, definitions included. The caller may change each schema as it is yielded."""
    if isinstance(schema, dict):
        yield place, schema
        for inner, part in list(parts(schema, place, _BY_NAME + _DEFINITIONS)):
            yield from everywhere(part, inner)


def leads_back(root: Any, reference: str) -> bool:
    """Whether the schema that a reference names contains itself."""
    waiting, seen = [resolve(root, reference)], set()
    while waiting:
        if isinstance(part := waiting.pop(), dict) and id(part) not in seen:
            if part.get("$ref") == reference:
                return True
            seen.add(id(part))
            waiting += [resolve(root, part.get("$ref")), *(inner for _, inner in parts(part, ""))]
    return False
