"""Every option, declared once. The API's checks, the flags, `config.toml`, `/set` and the server all read these."""

import difflib
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_type_hints

from minicpm_edge.errors import InputError

Schedule = Literal["auto", "fixed", "off"]
Acceptance = Literal["coupled", "rejection"]
Tool = Mapping[str, Any] | Callable[..., Any]
Name = str | os.PathLike[str]


class Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]
    plain: Callable[[Any], Any] = lambda value: value
    # How a flag spells it: a type, a tuple of choices, `list` for a repeated string, or None for no flag.
    spelling: Any = None

    def check(self, name: str, value: Any) -> Any:
        if not self.holds(value):
            raise InputError(f"{name} must be {self.wanted}, not {reprlib.repr(value)}.")
        return self.plain(value)


def is_whole(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, Integral)


def whole(least: int, most: float = math.inf) -> Rule:
    wanted = f"a whole number of {least} or more" if most == math.inf else f"a whole number from {least} to {most}"
    return Rule(wanted, lambda v: is_whole(v) and least <= int(v) <= most, int, int)


def _one_of(*choices: object) -> Rule:
    return Rule("one of " + ", ".join(map(str, choices)), lambda value: value in choices, spelling=choices)


def _number(least: float, most: float, wanted: str = "") -> Rule:
    def holds(value: Any) -> bool:
        return not isinstance(value, bool) and isinstance(value, Real) and least <= cast(float, value) <= most

    return Rule(f"a number {wanted or f'from {least:g} to {most:g}'}", holds, float, float)


def _are_stops(value: Any) -> bool:
    stops = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(stop, str) and stop for stop in stops)


_SWITCH = Rule("true or false", lambda value: isinstance(value, bool), spelling=bool)
_TEXT = Rule("a string", lambda value: isinstance(value, str), spelling=str)
_PATH = Rule("a string or a path", lambda value: isinstance(value, str | os.PathLike), spelling=str)
_STOPS = Rule(
    "a string or a list of strings, none of them empty",
    _are_stops,
    lambda value: (value,) if isinstance(value, str) else tuple(value),
    list,
)
_TOOLS = Rule("a list of schemas or functions", lambda value: isinstance(value, list | tuple), tuple)


@dataclass(frozen=True)
class Option:
    rule: Rule
    help: str
    default: Any = None


class SamplingOptions(TypedDict, total=False):
    """Those that decide how a token is chosen. A model's `generation_config.json` may give them other defaults."""

    temperature: Annotated[float | None, Option(_number(0, 100), "0 is greedy. The default is the model's own.", 0.0)]
    top_p: Annotated[
        float | None,
        Option(_number(1e-30, 1, "above 0 and at most 1"), "Sample from this share of the probability.", 1.0),
    ]
    top_k: Annotated[int | None, Option(whole(0), "Sample from this many tokens; 0 for all.", 0)]
    min_p: Annotated[float | None, Option(_number(0, 1), "Drop tokens less likely than this share of the best.", 0.0)]
    repetition_penalty: Annotated[
        float | None, Option(_number(0.01, 100), "1 is none. Default while thinking: 1.05.", 1.0)
    ]


class Options(SamplingOptions, total=False):
    """The keyword arguments of a request. None stands for the default."""

    max_tokens: Annotated[int | None, Option(whole(1), "The most tokens in a reply, reasoning included.")]
    seed: Annotated[int | None, Option(whole(0, 2**64 - 1), "One seed gives one text.")]
    stop: Annotated[str | Sequence[str] | None, Option(_STOPS, "End the answer before this text. May be repeated.", ())]
    think: Annotated[bool | None, Option(_SWITCH, "Reason before answering.", False)]
    think_budget: Annotated[int | None, Option(whole(0), "Close the reasoning after this many tokens.")]
    tools: Annotated[Sequence[Tool] | None, Option(_TOOLS, "Functions that the model may call.", ())]
    schedule: Annotated[
        Schedule | None, Option(_one_of("auto", "fixed", "off"), "How to speculate. Default: auto.", "auto")
    ]
    acceptance: Annotated[
        Acceptance | None,
        Option(_one_of("coupled", "rejection"), "How sampled guesses are judged. Default: coupled.", "coupled"),
    ]


class SourceOptions(TypedDict, total=False):
    """Those of `Engine.load` that say where the files are."""

    model: Annotated[Name, Option(_PATH, "4bit (the default), 8bit, bf16, demo, a hub id or a folder.", "4bit")]
    draft: Annotated[Name, Option(_PATH, "auto (the default), none, a hub id or a folder.", "auto")]
    revision: Annotated[str | None, Option(_TEXT, "A branch, tag or commit of the model.")]
    cache_dir: Annotated[Name | None, Option(_PATH, "Where downloads go, in place of the Hugging Face cache.")]
    offline: Annotated[bool, Option(_SWITCH, "Never use the network.", False)]


class LoadOptions(SourceOptions, total=False):
    precision: Annotated[
        str | None, Option(_one_of("native", "float32"), "Default: native on a GPU, float32 on a CPU.")
    ]
    draft_bits: Annotated[int | None, Option(_one_of(4, 8, 16), "Default: 4 with native, 16 with float32.")]
    max_context: Annotated[int | None, Option(whole(2), "Default: 32768 tokens, or less where memory is short.")]
    cache_bytes: Annotated[int | None, Option(whole(0), "Memory for keeping chats warm.")]
    max_concurrent: Annotated[int | None, Option(whole(1, 256), "Requests that run at once. Default: 8.", 8)]


def _declared(options: type) -> dict[str, Option]:
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(options, include_extras=True).items()}


SAMPLING, ASKING, SOURCE, LOADING = map(_declared, (SamplingOptions, Options, SourceOptions, LoadOptions))
SYSTEM = {"system": Option(_TEXT, "The system prompt.")}


def suggest(name: str, known: Iterable[str]) -> str:
    """The way out of a mistyped name, as a sentence."""
    known = list(known)
    nearest = difflib.get_close_matches(name[:100], known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."


def check_options(given: Mapping[str, Any], declared: Mapping[str, Option] = ASKING) -> dict[str, Any]:
    """The options that are set, as plain values."""
    for name in given:
        if name not in declared:
            raise InputError(f"There is no option {name!r}. {suggest(name, declared)}")
    return {name: declared[name].rule.check(name, value) for name, value in given.items() if value is not None}


class Settled(SimpleNamespace):
    """Every declared option as an attribute: its checked value, or else its default."""

    def __init__(self, declared: Mapping[str, Option], values: Mapping[str, Any]) -> None:
        super().__init__(**{name: values.get(name, option.default) for name, option in declared.items()})


class Sampling(Settled):
    def __init__(self, **values: Any) -> None:
        super().__init__(SAMPLING, values)

    @property
    def greedy(self) -> bool:
        # Below this, dividing by the temperature leaves float32 no digits for the noise.
        return bool(self.temperature < 1e-5)
