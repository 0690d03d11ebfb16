"""What a function returned or raised, as the text that the model gets: all of it, with its labels, or an error."""

import dataclasses
import enum
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pydantic
import pydantic_core

from minicpm_edge.errors import ToolError
from minicpm_edge.text.values import valid_text

MAX_RESULT_VALUES = 1_000_000
# The methods that give the values of tables and arrays in polars, Arrow, NumPy, PyTorch and MLX.
_CONVERTERS = ("to_dicts", "to_pylist", "tolist")


def error_text(error: BaseException) -> str:
    return valid_text(str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}")


def result_text(result: Any) -> str:
    """Text as it is, and anything else as JSON."""
    try:
        plain = _Walk().plain(result)
    except RecursionError:
        raise _unreadable("a value that holds itself, or is nested too deep") from None
    return valid_text(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False))


def _unreadable(what: str) -> ToolError:
    return ToolError(f"Error: the tool ran, but it returned {what}. It must return text, or data that JSON can hold.")


def _of_bytes(data: bytes | bytearray) -> str:
    text = data.decode(errors="replace")
    is_binary = "\0" in text or 10 * text.count("\ufffd") > len(text)
    return f"[{len(data):,} bytes of binary data, which cannot be shown]" if is_binary else text


def _labelled(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The fields of a dict, a dataclass, a named tuple, a database's row or a NumPy record."""
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    if (fields := getattr(value, "_fields", None)) and isinstance(value, Iterable):
        return zip(fields, value, strict=True)
    if type(value).__module__ == "sqlite3" and hasattr(value, "keys"):
        return zip(value.keys(), value, strict=True)
    if (names := getattr(getattr(value, "dtype", None), "names", None)) and not value.shape:
        return ((name, value[name]) for name in names)
    return None


def _as_name(key: Any) -> str:
    return ",".join(map(_as_name, key)) if isinstance(key, list) else key if isinstance(key, str) else json.dumps(key)


class _Walk:
    def __init__(self) -> None:
        self._values = 0

    def plain(self, value: Any) -> Any:
        self._values += 1
        if self._values > MAX_RESULT_VALUES:
            raise ToolError(
                f"Error: the tool ran, but it returned more than {MAX_RESULT_VALUES:,} values. Ask for less."
            )
        if isinstance(value, enum.Enum):
            return self.plain(value.value)
        if value is None or isinstance(value, str | int | float):
            return None if isinstance(value, float) and not math.isfinite(value) else value
        if isinstance(value, bytes | bytearray | memoryview):
            return _of_bytes(bytes(value))
        if isinstance(value, pydantic.BaseModel):
            return self.plain(pydantic_core.to_jsonable_python(value, inf_nan_mode="null", fallback=self.plain))
        if hasattr(value, "to_csv") and hasattr(value, "index"):  # pandas. Its printed form leaves rows out.
            is_a_count = value.index.name is None and list(value.index) == list(range(len(value)))
            return value.to_csv(index=not is_a_count, lineterminator="\n")
        if (fields := _labelled(value)) is not None:
            return self._of_fields([(self.plain(key), self.plain(inner)) for key, inner in fields])
        return self._of_an_object(value)

    @staticmethod
    def _of_fields(fields: list[tuple[Any, Any]]) -> Any:
        """A dict, or else a list of pairs if two fields have the same name, as after a join."""
        named = {_as_name(key): own for key, own in fields}
        return named if len(named) == len(fields) else fields

    def _of_an_object(self, value: Any) -> Any:
        dtype = getattr(value, "dtype", None)
        if getattr(dtype, "kind", None) in ("M", "m") and hasattr(value, "astype"):
            value = value.astype(str)  # NumPy's times would become counts of nanoseconds.
        converter = next((name for name in _CONVERTERS if hasattr(value, name)), None)
        if converter and not getattr(dtype, "names", None) and (converted := getattr(value, converter)()) is not value:
            return self.plain(converted)
        has_own_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
        if isinstance(value, Iterable) and (hasattr(value, "__len__") or not has_own_text):
            return list(map(self.plain, value))
        with suppress(pydantic_core.PydanticSerializationError):  # It knows dates, decimals, paths and the like.
            return pydantic_core.to_jsonable_python(value)
        if has_own_text and not isinstance(value, type) and str(value) != repr(value):
            return str(value)
        raise _unreadable(f"an object of the type {type(value).__qualname__}")
