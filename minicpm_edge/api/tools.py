"""A Python function as a tool. pydantic makes its schema, and checks and converts the model's arguments."""

import functools
import inspect
import json
import sys
import types
import typing
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Annotated, Any

import docstring_parser
import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

from minicpm_edge.api.results import MAX_RESULT_VALUES
from minicpm_edge.api.types import json_schema, problems, understood
from minicpm_edge.errors import InputError, ToolError
from minicpm_edge.text.prompt.declarations import CLOSED


def _described_by(function: Any) -> tuple[Any, set[str]]:
    """The object that has the function's name, docstring and annotations, and the arguments that are already bound."""
    bound: set[str] = set()
    while isinstance(function, functools.partial):
        function, bound = function.func, bound | set(function.keywords)
    return function, bound


def _hint(parameter: inspect.Parameter, source: Any) -> Any:
    """Resolves one annotation at a time, so that one which only a type checker can resolve spoils no other."""
    if parameter.annotation is parameter.empty:
        return Any
    inner = inspect.unwrap(source)
    names = getattr(inner, "__globals__", None) or vars(sys.modules.get(getattr(inner, "__module__", ""), types))
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, names, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any
    return hint | None if parameter.default is None and isinstance(hint, type | types.GenericAlias) else hint


def _field(parameter: inspect.Parameter, hint: Any, documented: str | None) -> tuple[Any, Any]:
    notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
    description = next(iter(notes), documented)
    named = pydantic.Field(alias=parameter.name, **{"description": description} if description else {})  # type: ignore[call-overload]
    return Annotated[understood(hint), named], ... if parameter.default is parameter.empty else parameter.default


class FunctionTool:
    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        source, bound = _described_by(function)
        self._function = function
        self.name: str = (
            name or getattr(function, "__name__", None) or getattr(source, "__name__", type(source).__name__)
        )
        try:
            given = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
        except (NameError, TypeError, ValueError) as cause:
            raise InputError(
                f"The signature of the tool {self.name} cannot be read ({cause}). Pass a schema."
            ) from None
        is_an_object = not (inspect.isroutine(source) or inspect.isclass(source))
        text = (inspect.getdoc(source) or "") if source.__doc__ or not is_an_object else source.__call__.__doc__ or ""
        doc = docstring_parser.parse(text)
        notes = {param.arg_name: " ".join((param.description or "").split()) for param in doc.params}
        # The fields are numbered, because pydantic forbids some names that a parameter may have.
        self._parameters = {f"p{n}": p for n, p in enumerate(given) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        fields: dict[str, Any] = {
            key: _field(p, _hint(p, source), notes.get(p.name)) for key, p in self._parameters.items()
        }
        takes_more = any(parameter.kind == parameter.VAR_KEYWORD for parameter in given)
        self._model, parameters = self._described(fields, "allow" if takes_more else "forbid")
        description = (doc.description or "") if doc.params else text
        function_schema = {"name": self.name, "description": description.strip(), "parameters": parameters}
        self.declaration: dict[str, Any] = {"type": "function", "function": function_schema, CLOSED: not takes_more}

    def _described(self, fields: dict[str, Any], extra: Any) -> tuple[type[pydantic.BaseModel], dict[str, Any]]:
        config = pydantic.ConfigDict(extra=extra, coerce_numbers_to_str=True)
        try:
            model = pydantic.create_model("Arguments", __config__=config, **fields)
            schema = json_schema(pydantic.TypeAdapter(model))
        except (pydantic.PydanticUserError, pydantic_core.SchemaError, NameError, TypeError):
            for key in fields if len(fields) > 1 else ():
                self._described({key: fields[key]}, extra)
            raise InputError(
                f"The parameter {self._parameters[next(iter(fields))].name} of the tool {self.name} has a type that "
                "pydantic cannot describe in JSON. Give it another, or pass a schema."
            ) from None
        schema.pop("additionalProperties", None)
        return model, {"type": "object", "properties": schema.pop("properties"), "required": []} | schema

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """What the function returns, which may be awaitable. It does not run on bad arguments."""
        try:
            checked = self._model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            way_out = "Correct its arguments, and call it again."
            raise ToolError(f"Error: {self.name} was not run. {problems(error)} {way_out}") from None
        positional, named = [], dict(checked.model_extra or {})
        for key, parameter in self._parameters.items():
            if parameter.kind == parameter.POSITIONAL_ONLY:
                positional.append(getattr(checked, key))
            elif key in checked.model_fields_set or isinstance(parameter.default, FieldInfo):
                named[parameter.name] = getattr(checked, key)
        result = self._function(*positional, **named)
        return _collected(result) if isinstance(result, AsyncIterator) else result


async def _collected(items: AsyncIterator[Any]) -> list[Any]:
    found = []
    async for item in items:
        found.append(item)
        if len(found) > MAX_RESULT_VALUES:  # It may have no end, and is refused for its size.
            break
    return found
