"""MiniCPM5's tool calls: <function name="f"><param name="k">v</param></function>."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from minicpm_edge.text.schemas import Schema

OPEN, CLOSE = "<function", "</function>"
_PARAM, _END_PARAM, _CDATA = '<param name="', "</param>", "<![CDATA["
_SPACE = re.compile(r"\s*")
_END_CDATA = re.compile(r"\]\]>\s*</param>")
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


class Parsed(NamedTuple):
    name: str
    arguments: dict[str, Any]
    length: int


# "opening" could still be prose, and any character may settle that. "open" waits for a closing tag.
Undecided = Literal["opening", "open"]


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    kinds = set(map(str, declared if isinstance(declared, list) else [declared]))
    for key in ("anyOf", "oneOf"):
        if isinstance(schema.get(key), list):
            kinds = kinds.union(*map(_kinds, schema[key]))
    if isinstance(schema.get("enum"), list) and any(isinstance(value, str) for value in schema["enum"]):
        kinds.add("string")
    return kinds


def _literal(raw: str) -> Any:
    """JSON, or a Python literal that JSON can carry; or else the text itself."""
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(raw.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return raw


def _typed(raw: str, schema: Any) -> Any:
    kinds = _kinds(schema)
    if kinds == {"string"}:
        return raw
    value = _literal(raw)
    if "integer" in kinds and isinstance(value, float) and value.is_integer():
        return int(value)
    if "string" not in kinds or (value is None and "null" in kinds):
        return value
    return value if any(type(value) in _PYTHON_TYPES.get(kind, ()) for kind in kinds) else raw


def _skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _value(text: str, at: int) -> tuple[str, int] | Undecided | None:
    inner = _skip_space(text, at)
    if text.startswith(_CDATA, inner):
        end = _END_CDATA.search(text, inner)
        return (text[inner + len(_CDATA) : end.start()], end.end()) if end else "open"
    end_param, end_call = text.find(_END_PARAM, at), text.find(CLOSE, at)
    if end_call >= 0 and not 0 <= end_param < end_call:
        return None
    return (text[at:end_param], end_param + len(_END_PARAM)) if end_param >= 0 else "open"


def parse_call(text: str, tools: Mapping[str, Schema]) -> Parsed | Undecided | None:
    """The call that `text` starts with; None if no continuation could make it a call to a declared tool."""
    headers = {f'{OPEN} name="{name}">': name for name in tools}
    header = next((header for header in headers if text.startswith(header)), None)
    if header is None:
        return "opening" if any(header.startswith(text) for header in headers) else None
    properties = (tools[headers[header]]["function"].get("parameters") or {}).get("properties", {})
    arguments: dict[str, Any] = {}
    at = _skip_space(text, len(header))
    while text.startswith(_PARAM, at):
        named = text.find('">', at + len(_PARAM))
        if named < 0:
            return "open"
        value = _value(text, named + 2)
        if not isinstance(value, tuple):
            return value
        key = text[at + len(_PARAM) : named]
        arguments[key] = _typed(value[0], properties.get(key))
        at = _skip_space(text, value[1])
    if text.startswith(CLOSE, at):
        return Parsed(headers[header], arguments, at + len(CLOSE))
    return "opening" if CLOSE.startswith(text[at:]) or _PARAM.startswith(text[at:]) else None
