"""Converts a call's values, which the model writes as unquoted text, to the types that the tool's schema gives them."""

import ast
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from minicpm_edge.errors import InputError
from minicpm_edge.limits import measure
from minicpm_edge.text.prompt.declarations import Schema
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
# The formats that are enforced. Any other is an annotation.
FORMATS: tuple[str, ...] = (
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
    "uri-reference",
)
FORMATS += (
    "uri-template",
    "iri",
    "iri-reference",
    "idn-email",
    "idn-hostname",
    "json-pointer",
    "relative-json-pointer",
)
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
        if isinstance(found, list):
            found = found[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(found) else None
        else:
            found = found.get(step) if isinstance(found, dict) else None
    return found


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _listed(schema: Schema, key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []


def branches(root: Schema, schema: Any) -> Iterator[Schema]:
    """The schema, and every schema in it that describes the same value."""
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
            found &= set(map(kind_of, values))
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


def matches(pattern: str, name: str) -> bool:
    """Whether a pattern matches. It takes linear time, whatever the pattern."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(name)
    except SchemaError:
        return False


def _section(schema: Schema, key: str) -> Schema:
    return schema[key] if isinstance(schema.get(key), dict) else {}


def declares(parameters: Schema, name: str) -> bool:
    return any(name in _section(branch, "properties") for branch in branches(parameters, parameters))


def _any_of(parameters: Schema, found: list[Any]) -> Schema:
    return {"anyOf": [schema for schema in found if kinds_of(parameters, schema) != ANY]}


def schema_of(parameters: Schema, name: str) -> Schema:
    """The schema of one argument, wherever the tool's parameters declare it."""
    sections = (_section(branch, "properties") for branch in branches(parameters, parameters))
    if found := [properties[name] for properties in sections if name in properties]:
        return _any_of(parameters, found)
    return schema_of_others(parameters, lambda pattern: matches(pattern, name))


def schema_of_others(parameters: Schema, fits: Callable[[str], bool]) -> Schema:
    """The schema of the arguments that are not declared by name, and whose names match these patterns."""
    whole = list(branches(parameters, parameters))
    found = [own for branch in whole for pattern, own in _section(branch, "patternProperties").items() if fits(pattern)]
    return _any_of(parameters, found or [_section(branch, "additionalProperties") for branch in whole])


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
    return value if not isinstance(value, str) and kind_of(value) in kinds else raw


def is_bare(root: Schema, schema: Schema) -> bool:
    """Whether a constrained call writes such a value without quotes.

    Any other value is JSON, including a string with a format.
    """
    kinds, formatted = kinds_of(root, schema), any(part.get("format") in FORMATS for part in branches(root, schema))
    return "string" in kinds and not kinds & {"array", "object"} and not formatted
