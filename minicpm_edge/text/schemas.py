"""Tools as OpenAI-style schemas, from schemas or from typed Python functions."""

import enum
import inspect
import json
import re
import reprlib
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from minicpm_edge.errors import InputError
from minicpm_edge.options import Tool

Schema = dict[str, Any]
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def _choices(values: list[Any]) -> Schema:
    kinds = {_JSON_TYPES[type(value)] for value in values}
    return {"type": kinds.pop(), "enum": values} if len(kinds) == 1 else {"enum": values}


def _type_schema(hint: Any) -> Schema:
    """Raises KeyError for a type that JSON cannot carry."""
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Annotated:
        notes = [note for note in inner[1:] if isinstance(note, str)]
        return _type_schema(inner[0]) | ({"description": notes[0]} if notes else {})
    if origin is Literal:
        return _choices(list(inner))
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_type_schema(option) for option in inner]}
    if origin in (list, Sequence):
        return {"type": "array"} | ({"items": _type_schema(inner[0])} if inner else {})
    if origin in (dict, Mapping) or typing.is_typeddict(hint):
        return {"type": "object"}
    if isinstance(hint, type) and issubclass(hint, enum.StrEnum | enum.IntEnum):
        return _choices([member.value for member in hint])
    return {"type": _JSON_TYPES[origin]}


def _function_schema(function: Callable[..., Any]) -> Schema:
    name = getattr(function, "__name__", repr(function))
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
    except (NameError, TypeError, ValueError) as cause:
        raise InputError(f"The signature of the tool {name} cannot be read ({cause}). Pass a schema.") from None
    summary, *rest = re.split(r"\n\s*(?:Args|Arguments|Parameters):\s*\n", inspect.getdoc(function) or "", maxsplit=1)
    notes = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)$", "\n " + "".join(rest), re.MULTILINE))
    properties = {}
    for parameter in parameters:
        try:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise KeyError
            properties[parameter.name] = _type_schema(parameter.annotation)
        except KeyError:
            raise InputError(
                f"The parameter {parameter.name} of the tool {name} must be a named one, annotated with str, int, "
                "float, bool, list, dict, Literal or a union of them. Annotate it, or pass a schema."
            ) from None
        if parameter.name in notes:
            properties[parameter.name]["description"] = notes[parameter.name]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    described = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": summary.strip(), "parameters": described}


def _schema(tool: Tool) -> Schema:
    try:
        schema = _function_schema(tool) if callable(tool) else json.loads(json.dumps(tool))
    except (TypeError, ValueError):
        schema = None
    if isinstance(schema, dict) and "function" not in schema:
        schema = {"type": "function", "function": {key: value for key, value in schema.items() if key != "type"}}
    function = schema["function"] if isinstance(schema, dict) else None
    if not isinstance(function, dict) or not re.fullmatch(r"[\w.:-]+", str(function.get("name") or "")):
        raise InputError(f"The tool {reprlib.repr(tool)} needs a plain name. Pass a named function or a JSON schema.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise InputError(f"The parameters of the tool {function['name']} are not a JSON schema. Give an object.")
    return dict(schema or {})


def tool_schemas(tools: Sequence[Tool]) -> dict[str, Schema]:
    """By name, in the order given."""
    schemas: dict[str, Schema] = {}
    for schema in map(_schema, tools):
        name = str(schema["function"]["name"])
        if name in schemas:
            raise InputError(f"Two tools are named {name}. Rename one.")
        schemas[name] = schema
    return schemas
