"""The options of a request, and their checks."""

import difflib
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypedDict, cast

from minicpm_edge.errors import InputError

Schedule = Literal["auto", "fixed", "off"]
Acceptance = Literal["coupled", "rejection"]
Tool = Mapping[str, Any] | Callable[..., Any]


class Options(TypedDict, total=False):
    """The keyword arguments of a request. None stands for the default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    think: bool | None
    think_budget: int | None
    tools: Sequence[Tool] | None
    schedule: Schedule | None
    acceptance: Acceptance | None


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def greedy(self) -> bool:
        # Below this, dividing by the temperature leaves float32 no digits for the noise.
        return self.temperature < 1e-5

    def overridden(self, options: Mapping[str, Any]) -> "Sampling":
        given = {field.name: options.get(field.name) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


class Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]
    plain: Callable[[Any], Any] = lambda value: value

    def check(self, name: str, value: Any) -> Any:
        if not self.holds(value):
            raise InputError(f"{name} must be {self.wanted}, not {reprlib.repr(value)}.")
        return self.plain(value)


def is_whole(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, Integral)


def whole(least: int, most: float = math.inf) -> Rule:
    wanted = f"a whole number of {least} or more" if most == math.inf else f"a whole number from {least} to {most}"
    return Rule(wanted, lambda v: is_whole(v) and least <= int(v) <= most, int)


def one_of(*choices: object) -> Rule:
    return Rule("one of " + ", ".join(map(str, choices)), lambda value: value in choices)


def _number(wanted: str, holds: Callable[[Any], bool]) -> Rule:
    return Rule(f"a number {wanted}", lambda v: not isinstance(v, bool) and isinstance(v, Real) and holds(v), float)


def _are_stops(value: Any) -> bool:
    stops = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(stop, str) and stop for stop in stops)


FLAG = Rule("true or false", lambda value: isinstance(value, bool))

RULES = {
    "max_tokens": whole(1),
    "temperature": _number("from 0 to 100", lambda value: 0 <= value <= 100),
    "top_p": _number("above 0 and at most 1", lambda value: 1e-30 < value <= 1),
    "top_k": whole(0),
    "min_p": _number("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": _number("from 0.01 to 100", lambda value: 0.01 <= value <= 100),
    "seed": whole(0, 2**64 - 1),
    "stop": Rule(
        "a string or a list of strings, none of them empty",
        _are_stops,
        lambda value: (value,) if isinstance(value, str) else tuple(value),
    ),
    "think": FLAG,
    "think_budget": whole(0),
    "tools": Rule("a list of schemas or functions", lambda value: isinstance(value, list | tuple), tuple),
    "schedule": one_of("auto", "fixed", "off"),
    "acceptance": one_of("coupled", "rejection"),
}


def suggest(name: str, known: Iterable[str]) -> str:
    """The way out of a mistyped name, as a sentence."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."


def check_options(options: Mapping[str, Any]) -> Options:
    """The options that are set, as plain values."""
    for name in options:
        if name not in RULES:
            raise InputError(f"There is no option {name!r}. {suggest(name, RULES)}")
    given = {name: RULES[name].check(name, value) for name, value in options.items() if value is not None}
    return cast(Options, given)
