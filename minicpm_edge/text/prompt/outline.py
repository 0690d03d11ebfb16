"""A JSON schema as a list of its fields. It takes fewer tokens than the JSON, and a small model follows it better."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.arguments import resolve

_MAX_DEPTH, _MAX_LINES = 8, 2000
_UNSAID = {"title", "$schema", "$id", "$defs", "definitions", "required"}
_LAID_OUT = {"type", "description", "properties"}


def _flattened(root: Schema, schema: Any) -> Schema:
    """The schema with its reference followed, and with "this or null" made into one type."""
    own = dict(schema) if isinstance(schema, dict) else {} if schema else {"not": {}}
    if isinstance(options := own.get("anyOf"), list) and len(options) == 2 and {"type": "null"} in options:
        (other, *_) = [option for option in options if option != {"type": "null"}] or options
        del own["anyOf"]
        return _flattened(root, other) | own | {"nullable": True}
    target = resolve(root, own.get("$ref"))
    if isinstance(target, dict) and target.keys().isdisjoint(own.keys() - {"description", "title"}):
        del own["$ref"]
        return target | own
    return own


def _described(root: Schema, schema: Any, depth: int, optional: bool = False) -> tuple[str, Schema]:
    """The text that follows a field's name, and the schema whose fields are listed under it."""
    own = _flattened(root, schema)
    kind = own.get("type", "any")
    facts = [" or ".join(kind) if isinstance(kind, list) else str(kind), *(["optional"] if optional else [])]
    inner = own
    if isinstance(own.get("items"), dict) and "properties" not in own and depth < _MAX_DEPTH:
        items, inner = _described(root, own.pop("items"), depth + 1)
        facts.append(f"of {items}")
    if isinstance(own.get("additionalProperties"), bool):
        del own["additionalProperties"]
    facts += [f"{key} {json.dumps(own[key], ensure_ascii=False)}" for key in own if key not in _UNSAID | _LAID_OUT]
    return f"({', '.join(facts)})" + (f": {own['description']}" if own.get("description") else ""), inner


def _fields(root: Schema, schema: Schema, depth: int) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        described, inner = _described(root, field, depth, name not in schema.get("required", ()))
        yield f"{'  ' * depth}- {name} {described}"
        yield from _fields(root, inner, depth + 1) if depth < _MAX_DEPTH else ['"$ref"']


def outline(schema: Schema) -> str | None:
    """None if a list cannot describe the whole schema: it has no fields, it is recursive, or a union in it has
    references.
    """
    whole, inner = _described(schema, schema, 0)
    lines = list(islice(_fields(schema, inner, 0), _MAX_LINES))
    opening = "Answer in JSON with these fields:" if whole == "(object)" else f"Answer in JSON {whole}"
    text = "\n".join([opening, *lines])
    return text if 0 < len(lines) < _MAX_LINES and "$ref" not in text else None
