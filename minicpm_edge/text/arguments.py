"""A call's values are written as bare text. What each one means depends on the whole of its tool's schema."""

import ast
import json
import warnings
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from minicpm_edge.errors import InputError
from minicpm_edge.limits import measure
from minicpm_edge.text.declarations import Schema
from minicpm_edge.text.values import STRICT_JSON, map_strings, valid_text

_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY = frozenset(_KINDS.values())
_ONLY_OF_STRINGS = ("pattern", "minLength", "maxLength", "format")
# Past this, Python's own parser may take much memory.
_MAX_LITERAL = 100_000


def resolve(root: Schema, reference: Any) -> Any:
    """What a `$ref` points to within its own schema, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        steps = {str(index): item for index, item in enumerate(found)} if isinstance(found, list) else found
        found = steps.get(step) if isinstance(steps, dict) else None
    return found


def _listed(schema: Schema, key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []


def branches(root: Schema, schema: Any) -> Iterator[Schema]:
    """The schema, and every other that speaks of the same value."""
    seen, waiting = set(), [schema]
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [resolve(root, schema.get("$ref")), schema.get("then"), schema.get("else")]
            waiting += _listed(schema, "allOf") + _listed(schema, "anyOf") + _listed(schema, "oneOf")


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def kinds_of(root: Schema, schema: Any) -> frozenset[str]:
    """The JSON types that a value may have."""
    known: dict[int, frozenset[str]] = {}

    def kinds(schema: Any, depth: int) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > 50 or id(schema) in known:
            return known.get(id(schema), ANY)
        known[id(schema)] = found = ANY
        if declared := schema.get("type"):
            named = set(map(str, declared if isinstance(declared, list) else [declared]))
            found = ANY & (named | {"integer"} if "number" in named else named) or ANY
        if values := constants(schema):
            found &= {_KINDS[type(value)] for value in values}
        for part in [resolve(root, schema.get("$ref")), *_listed(schema, "allOf")]:
            found &= kinds(part, depth + 1)
        for key in ("anyOf", "oneOf"):
            if options := _listed(schema, key):
                found &= frozenset().union(*(kinds(option, depth + 1) for option in options))
        if found == ANY and any(key in schema for key in _ONLY_OF_STRINGS):
            found = frozenset({"string"})
        known[id(schema)] = found | {"null"} if schema.get("nullable") is True else found
        return known[id(schema)]

    return kinds(schema, 0)


def _matches(pattern: str, name: str) -> bool:
    """In linear time, whatever the pattern."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(name)
    except SchemaError:
        return False


def _section(schema: Schema, key: str) -> Schema:
    return schema[key] if isinstance(schema.get(key), dict) else {}


def declares(parameters: Schema, name: str) -> bool:
    return any(name in _section(branch, "properties") for branch in branches(parameters, parameters))


def schema_of(parameters: Schema, name: str) -> Schema:
    """Of one argument, wherever the tool's parameters declare it."""
    whole = list(branches(parameters, parameters))
    found = [branch["properties"][name] for branch in whole if name in _section(branch, "properties")]
    patterned = (item for branch in whole for item in _section(branch, "patternProperties").items())
    found = found or [schema for pattern, schema in patterned if _matches(pattern, name)]
    found = found or [_section(branch, "additionalProperties") for branch in whole]
    return {"anyOf": [schema for schema in found if kinds_of(parameters, schema) != ANY]}


def literal(raw: str) -> Any:
    """JSON, or a Python literal that JSON can carry; or else the text itself."""
    try:
        try:
            value = STRICT_JSON.decode(raw)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):
                value = json.loads(json.dumps(ast.literal_eval(raw.strip()[:_MAX_LITERAL]), allow_nan=False))
            if len(raw) > _MAX_LITERAL:
                return raw
        measure(value, "An argument")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, InputError):
        return raw
    return map_strings(value, valid_text)


def typed(raw: str, parameters: Schema, name: str) -> Any:
    schema = schema_of(parameters, name)
    kinds, parts = kinds_of(parameters, schema), list(branches(parameters, schema))
    if any(raw in constants(part) for part in parts):
        return raw
    if "string" in kinds and kinds != ANY and raw.startswith('"'):
        # Quotes are part of a string, unless its format has no place for them.
        return literal(raw) if any("format" in part for part in parts) else raw
    value = raw if kinds == {"string"} else literal(raw)
    if isinstance(value, float) and value.is_integer() and "integer" in kinds and "number" not in kinds:
        return int(value)
    if "string" not in kinds or kinds == ANY:
        return value
    return value if not isinstance(value, str) and _KINDS[type(value)] in kinds else raw


def may_be_bare(parameters: Schema, name: str) -> bool:
    """Whether a held call writes this argument as bare text. Anything else is JSON, a formatted string in quotes."""
    schema = schema_of(parameters, name)
    kinds = kinds_of(parameters, schema)
    return (
        "string" in kinds
        and not kinds & {"array", "object"}
        and not any("format" in p for p in branches(parameters, schema))
    )
