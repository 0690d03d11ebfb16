"""Tools as the OpenAI, Anthropic, Ollama and MCP packages declare them, in the one form that the template shows."""

import json
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from minicpm_edge.errors import InputError
from minicpm_edge.text.values import as_data, map_strings, valid_text

Schema = dict[str, Any]
# Marks the declaration of a Python function that takes no other arguments. The prompt does not show it.
CLOSED = "minicpm_edge_closed"
_PARAMETERS = ("parameters", "input_schema", "inputSchema")
# A name stands between quotes in a tag.
_NAME = re.compile(r"[^\s<>&\"']([^<>&\"'\n]{0,254}[^\s<>&\"'])?")


def _declaration(tool: Any) -> Schema:
    try:
        declared = json.loads(json.dumps(as_data(tool, "A tool"), allow_nan=False))
    except (TypeError, ValueError) as cause:
        raise InputError(
            f"The tool {reprlib.repr(tool)} is not JSON ({cause}). Pass a function or a JSON schema."
        ) from None
    if isinstance(declared, dict) and "function" not in declared:
        flat = declared | {"parameters": next(filter(None, map(declared.get, _PARAMETERS)), None)}
        kept = (key for key in ("name", "description", "parameters", "strict") if flat.get(key) is not None)
        declared = {"type": "function", "function": {key: flat[key] for key in kept}}
    function = declared["function"] if isinstance(declared, dict) else None
    if (
        not isinstance(function, dict)
        or not isinstance(function.get("name"), str)
        or not _NAME.fullmatch(function["name"])
    ):
        raise InputError(f"The tool {reprlib.repr(tool)} needs a plain name. Pass a named function or a JSON schema.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties") or {}, dict):
        raise InputError(f"The parameters of the tool {function['name']} are not a JSON schema. Give an object.")
    return dict(map_strings(declared, valid_text))


def tool_schemas(tools: Sequence[Any]) -> dict[str, Schema]:
    """By name, in the order given."""
    schemas: dict[str, Schema] = {}
    for schema in map(_declaration, tools):
        name = schema["function"]["name"]
        if name in schemas:
            raise InputError(f"Two tools are named {name}. Rename one.")
        schemas[name] = schema
    return schemas


def as_shown(tool: Schema) -> Schema:
    return {key: value for key, value in tool.items() if key != CLOSED}


def parameters_of(tool: Schema) -> Schema:
    return tool["function"].get("parameters") or {}
