"""Text and patterns, in the syntax of llguidance's Lark."""

import json
import re
from collections.abc import Iterator

from llguidance import regex_to_lark

_ANYTHING = "(?s:.*)"
_IN_A_PATTERN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?:|.", re.DOTALL)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(text: str) -> str:
    return f"~/{_ANYTHING}{regex_to_lark(re.escape(text))}{_ANYTHING}/"


def _alternatives(pieces: list[str]) -> Iterator[list[str]]:
    """A pattern's top-level alternatives. A group that is a whole alternative is split too."""
    current, depth, groups = list[str](), 0, 0
    for piece in [*pieces, "|"]:
        if piece == "|" and not depth:
            is_a_group = groups == 1 and current[0] in ("(", "(?:") and current[1] != "?" and current[-1] == ")"
            yield from _alternatives(current[1:-1]) if is_a_group else [current]
            current, groups = [], 0
        else:
            groups += piece in ("(", "(?:") and not depth
            depth += (piece in ("(", "(?:")) - (piece == ")")
            current.append(piece)


def searching(pattern: str) -> str | None:
    """Converts a schema's pattern, which may match anywhere, into a grammar's, which must match the whole text.

    It returns None if the pattern has an anchor anywhere but at the ends of its alternatives.
    """
    whole = []
    for pieces in _alternatives(_IN_A_PATTERN.findall(pattern)):
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[starts : len(pieces) - ends]
        if {"^", "$", r"\A", r"\z"} & set(inner):
            return None
        whole.append(f"{'' if starts else _ANYTHING}(?:{''.join(inner)}){'' if ends else _ANYTHING}")
    return f"/{regex_to_lark('|'.join(whole), 'dw')}/"
