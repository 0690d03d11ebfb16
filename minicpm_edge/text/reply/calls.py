"""Parses MiniCPM5's tool calls, <function name="f"><param name="k">v</param></function>, and its common mistakes in
them.
"""

import html
import json
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from minicpm_edge.text.prompt.declarations import Schema, parameters_of
from minicpm_edge.text.reply.arguments import declares, is_bare, literal, schema_of, typed
from minicpm_edge.text.reply.quotes import is_quoted
from minicpm_edge.text.values import STRICT_JSON

OPEN, CLOSE, WRAPPER, END_WRAPPER = "<function", "</function>", "<tool_call>", "</tool_call>"
PARAM, END_PARAM, CDATA = "<param", "</param>", "<![CDATA["
# The model may put all its arguments into one of these, as JSON.
WRAPPING_NAMES = ("arguments", "properties")
_MAX_HEADER = 400
_SPACE = re.compile(r"\s*")
_HEADER_SO_FAR = re.compile(rf"{OPEN}\s*(?:[\w:-]+\s*(?:=[^<>]*)?)?")
_NAME = re.compile(r"""(?<![\w:-])name\s*=\s*(?:"([^"]*)"|'([^']*)')""")
_TAG = re.compile(rf"{PARAM}(?=[\s>]|name)([^<>]*)>|{CLOSE}|{OPEN}\s*name")
_IN_VALUE = re.compile(rf"{END_PARAM[:-1]}\s*>|{CLOSE}|{PARAM}\s*name\s*=|{re.escape(CDATA)}")
# The template does not escape a value's own "]]>", so only one that a tag follows ends it.
_END_CDATA = re.compile(rf"\]\]>\s*(?:{END_PARAM[:-1]}\s*>|(?={PARAM}\b|{CLOSE}))")
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[\da-fA-F]{1,6});")
# The name given to a call that cannot be parsed. No tool has this name, so the client answers it with an error.
MISCALL = "malformed_call"
_MISCALL = re.compile(
    rf"^[ \t]*(?:{OPEN}\s*(?:name\s*)?=[^\n>]*(?:>\s*(?:<|\Z)|\Z)|{WRAPPER}\s*[{{<])"
    rf"|{OPEN}\s*name\s*=[^\n<>]*>\s*<|{PARAM}\s*name\s*=|{CLOSE}\s*\Z",
    re.MULTILINE,
)


class Parsed(NamedTuple):
    name: str
    arguments: dict[str, Any]
    length: int


# "opening" could still be prose, and any character may settle that. "open" waits for a closing tag.
Undecided = Literal["opening", "open"]


def _skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _unescaped(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def _name_in(attributes: str) -> str:
    found = _NAME.search(attributes)
    return _unescaped(found[1] or found[2] or "").strip() if found else ""


def _value(text: str, at: int) -> tuple[str, int] | None:
    """A value and where it ends, or None while that is open."""
    if text.startswith(CDATA, inner := _skip_space(text, at)):
        end = _END_CDATA.search(text, inner)
        return (text[inner + len(CDATA) : end.start()].replace(f"]]>{CDATA}", ""), end.end()) if end else None
    value = ""
    while stop := _IN_VALUE.search(text, at):
        value += _unescaped(text[at : stop.start()])
        if stop[0] != CDATA:
            return (value, stop.end()) if stop[0].startswith(END_PARAM[:-1]) else (value.strip(), stop.start())
        if (end_of_data := text.find("]]>", stop.end())) < 0:
            break
        value, at = value + text[stop.end() : end_of_data], end_of_data + 3
    return None


def _json_value(text: str, at: int) -> tuple[str, int] | None:
    """Under a grammar, a list or an object is plain JSON, whose strings may contain anything, even tags."""
    with suppress(ValueError, RecursionError):
        end = STRICT_JSON.raw_decode(text, at)[1]
        return (text[at:end], end + len(END_PARAM)) if text.startswith(END_PARAM, end) else None
    return None


def _arguments(written: list[tuple[str, str]], parameters: Schema, constrained: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, raw in written:
        wraps = name in WRAPPING_NAMES and parameters.get("properties") and not declares(parameters, name)
        if wraps and isinstance(wrapped := literal(raw), dict):
            for key, value in wrapped.items():
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                arguments.setdefault(key, typed(text, parameters, key))
        elif constrained and not is_bare(parameters, schema_of(parameters, name)):
            arguments.setdefault(name, literal(raw))
        elif name:
            arguments.setdefault(name, typed(raw, parameters, name))
    return arguments


def parse_call(
    text: str, tools: Mapping[str, Schema], constrained: Set[str] = frozenset()
) -> Parsed | Undecided | None:
    """The call that `text` starts with; None if no continuation could make it a call. Its tool may be undeclared."""
    start = _skip_space(text, len(WRAPPER)) if text.startswith(WRAPPER) else 0
    opening = text[start : start + _MAX_HEADER]
    header, closed, _ = opening.partition(">")
    if not closed:
        plausible = OPEN.startswith(header) or _HEADER_SO_FAR.fullmatch(header)
        return "opening" if plausible and len(header) < _MAX_HEADER else None
    name = _name_in(header[len(OPEN) :])
    if not _HEADER_SO_FAR.fullmatch(header) or not name:
        return None
    parameters = parameters_of(tools[name]) if name in tools else {}
    written, at = list[tuple[str, str]](), start + len(header) + 1
    while tag := _TAG.search(text, at):
        if tag[0] == CLOSE:
            return Parsed(name, _arguments(written, parameters, name in constrained), tag.end())
        if tag[0].startswith(OPEN):
            return None  # The first opening was only a mention, and this second one may be the call.
        key = _name_in(tag[1])
        if tag[1].endswith("/"):
            value: tuple[str, int] | None = "", tag.end()
        elif (
            name in constrained
            and text.startswith(("[", "{", '"'), tag.end())
            and not is_bare(parameters, schema_of(parameters, key))
        ):
            value = _json_value(text, tag.end())
        else:
            value = _value(text, tag.end())
        if value is None:
            break
        written.append((key, value[0]))
        at = value[1]
    return "open"


def is_miscall(text: str) -> bool:
    """Whether an answer's text holds a call that could not be parsed, and not just a mention or a quotation of one."""
    at, before = 0, ""
    while found := _MISCALL.search(text, at):
        before += text[at : found.end() - len(found[0].lstrip())]
        if not is_quoted(before):
            return True
        # The rest of a quoted call is quoted too, and quotation marks in its values open no new quotation.
        end = text.find(CLOSE, found.start())
        at = found.end() if end < 0 else end + len(CLOSE)
    return False
