"""Python types as JSON schemas, and JSON as their instances, through pydantic."""

import re
import sys
import types
import typing
from functools import reduce
from operator import or_
from typing import Annotated, Any

import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema

from minicpm_edge.errors import InputError
from minicpm_edge.text.grammars.keywords import everywhere

_LOOKAROUND = re.compile(r"\(\?<?[=!]")


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats a name, and would cost tokens in every prompt."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(adapter: pydantic.TypeAdapter[Any]) -> dict[str, Any]:
    schema = adapter.json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return schema


def understood(hint: Any, within: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of typing_extensions."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if sys.version_info >= (3, 12) or origin is typing.Literal:
        return hint
    if typing.is_typeddict(hint):
        if hint in within:
            return dict
        fields = {
            name: understood(own, (*within, hint))
            for name, own in typing.get_type_hints(hint, include_extras=True).items()
        }
        remade = typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[misc]
        remade.__required_keys__, remade.__doc__ = hint.__required_keys__, hint.__doc__
        return remade
    changed = tuple(understood(part, within) for part in (inner[:1] if origin is Annotated else inner))
    if all(new is old for new, old in zip(changed, inner, strict=False)):
        return hint
    if origin in (typing.Union, types.UnionType):
        return reduce(or_, changed)
    return origin[(*changed, *inner[len(changed) :])] if len(inner) > 1 else origin[changed[0]]


def problems(error: pydantic.ValidationError) -> str:
    return " ".join(
        f"{'.'.join(map(str, found['loc'])) or 'The value'}: {found['msg']}." for found in error.errors()[:10]
    )


class AnswerType:
    """The grammar enforces as much of the type as it can, and the type's own validation then checks the rest."""

    def __init__(self, hint: Any) -> None:
        try:
            self.adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(understood(hint))
            self.schema = json_schema(self.adapter)
        except Exception as cause:  # pydantic runs the type's own code.
            reason = str(cause).partition("\n")[0]
            raise InputError(f"schema must be a JSON schema, or a type that pydantic understands ({reason}).") from None
        for _, part in everywhere(self.schema):
            self._loosen(part)

    @staticmethod
    def _loosen(part: dict[str, Any]) -> None:
        if "properties" in part:
            part.setdefault("additionalProperties", False)
        part.pop("uniqueItems", None)
        if _LOOKAROUND.search(part.get("pattern", "")):
            del part["pattern"]

    def parse(self, text: str) -> Any:
        try:
            return self.adapter.validate_json(text)
        except pydantic.ValidationError as error:
            raise ValueError(problems(error)) from None
