"""The values that a schema rules out, which `not`, `if` and `oneOf` need.

A result may miss some, but never has a wrong one.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.arguments import ANY, constants, is_number, kind_of, resolve

_MAX_DEPTH, _MAX_WAYS, _MAX_LISTED = 6, 16, 200
# A limit, the type that it is on, and the limit that is its opposite.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


def _other_than(words: Sequence[str]) -> str:
    """A pattern for every string but these, which are sorted."""
    longer = [word for word in words if word]
    branches = {first: [word[1:] for word in group] for first, group in groupby(longer, lambda word: word[0])}
    escaped = {first: re.escape(first) if first.isprintable() else f"\\x{{{ord(first):x}}}" for first in branches}
    ways = [f"[^{''.join(escaped.values())}][\\s\\S]*" if branches else r"[\s\S]+"]
    ways += [escaped[first] + _other_than(rests) for first, rests in branches.items()]
    return f"(?:{'|'.join(ways)}){'' if '' in words else '?'}"


def _of_other_kinds(kinds: set[str]) -> list[Schema]:
    """A schema for the values of all other types. No schema can ask for a number that is not whole."""
    others = ANY - kinds - ({"number", "integer"} if kinds & {"number", "integer"} else set())
    return [{"type": sorted(others)}] if others else []


def _other_values(values: list[Any]) -> Iterator[Schema]:
    words = sorted({value for value in values if isinstance(value, str)})
    if words and sum(map(len, words)) <= _MAX_LISTED and max(map(len, words)) <= 50:
        yield {"type": "string", "pattern": f"^{_other_than(words)}$"}
    if len(switches := {value for value in values if isinstance(value, bool)}) == 1:
        yield {"const": not switches.pop()}
    if numbers := sorted({value for value in values if is_number(value)}):
        yield {"type": "number", "exclusiveMaximum": numbers[0]}
        yield {"type": "number", "exclusiveMinimum": numbers[-1]}
    yield from _of_other_kinds(set(map(kind_of, values)))


class Outline(NamedTuple):
    """What is certain about every value that fits a schema."""

    kinds: frozenset[str] = ANY
    values: frozenset[str] | None = None
    required: frozenset[str] = frozenset()
    properties: tuple[tuple[str, "Outline"], ...] = ()

    def __and__(self, other: "Outline") -> "Outline":
        known = [values for values in (self.values, other.values) if values is not None]
        values = frozenset.intersection(*known) if known else None
        return Outline(
            self.kinds & other.kinds, values, self.required | other.required, self.properties + other.properties
        )

    @property
    def is_empty(self) -> bool:
        if self.kinds != {"object"}:
            return not self.kinds or self.values == frozenset()
        merged: dict[str, Outline] = {}
        for name, outline in self.properties:
            if name in self.required:
                merged[name] = merged[name] & outline if name in merged else outline
        return any(outline.is_empty for outline in merged.values())


class Negator:
    def __init__(self, root: Any) -> None:
        self._root = root
        # By the id of a part. The part is kept too, so that its id cannot be reused.
        self._outlines: dict[tuple[int, int], tuple[Any, Outline]] = {}

    def outline(self, part: Any, depth: int = 0) -> Outline:
        if not isinstance(part, dict) or depth > _MAX_DEPTH:
            return Outline(frozenset()) if part is False else Outline()
        if (key := (id(part), depth)) not in self._outlines:
            self._outlines[key] = part, self._outline(part, depth + 1)
        return self._outlines[key][1]

    def _outline(self, part: Schema, depth: int) -> Outline:
        if "$ref" in part:  # Older drafts of JSON Schema ignore the keywords beside it.
            return self.outline(resolve(self._root, part["$ref"]), depth)
        properties = tuple((name, self.outline(own, depth + 1)) for name, own in part.get("properties", {}).items())
        found = Outline(_declared_kinds(part), None, frozenset(part.get("required", ())), properties)
        if values := constants(part):
            kinds = frozenset(map(kind_of, values))
            literal = (json.dumps(float(v) if kind_of(v) == "integer" else v) for v in values)
            kinds |= {"integer", "number"} if kinds & {"integer", "number"} else set()
            found &= Outline(kinds, None if kinds & {"array", "object"} else frozenset(literal))
        for inner in part.get("allOf", ()):
            found &= self.outline(inner, depth)
        for options in filter(None, map(part.get, ("anyOf", "oneOf"))):
            found &= Outline(frozenset().union(*(self.outline(option, depth).kinds for option in options)))
        return found

    def ways_out(self, part: Any, beside: Outline = Outline(), depth: int = 0) -> list[Any]:  # noqa: B008
        """Schemas whose values all break this one. `beside` is what else is known of the value."""
        if not isinstance(part, dict) or depth > _MAX_DEPTH:
            return [True] if part is False else []
        if "$ref" in part:
            return self.ways_out(resolve(self._root, part["$ref"]), beside, depth + 1)
        ways = []
        for way in self._ways(part, beside, depth + 1):
            if not (self.outline(way) & beside).is_empty:
                ways.append(way)
            if len(ways) == _MAX_WAYS:
                break
        return ways

    def _ways(self, part: Schema, beside: Outline, depth: int) -> Iterator[Any]:
        """The ways to break a schema, with those that restrict a reply least first."""
        own, others = part.get("properties", {}), dict(beside.properties)
        tags = [name for name in own if name in others and (self.outline(own[name]) & others[name]).is_empty]
        yield from ({"type": "object", "required": [name]} for name in tags)
        yield from ({"type": "object", "properties": {name: False}} for name in part.get("required", ()))
        if part.get("additionalProperties") is False and not part.get("patternProperties"):
            yield from ({"type": "object", "required": [name]} for name in others if name not in own)
        if "not" in part:
            yield part["not"]
        yield from _of_other_kinds(set(_declared_kinds(part)))
        if values := constants(part):
            yield from _other_values(values)
        for keyword, (kind, opposite, shift) in _OPPOSITES.items():
            if is_number(part.get(keyword)) and (shift >= 0 or part[keyword] > 0):
                yield {"type": kind, opposite: part[keyword] + shift}
        for inner in part.get("allOf", ()):
            yield from self.ways_out(inner, beside, depth)
        for options in filter(None, map(part.get, ("anyOf", "oneOf"))):
            if len(options) <= _MAX_WAYS and all(each := [self.ways_out(o, beside, depth)[:2] for o in options]):
                yield {"allOf": [{"anyOf": ways} for ways in each]}
        for name in (name for name in own if name not in tags):
            if ways := self.ways_out(own[name], others.get(name, Outline()), depth + 1):
                yield {"type": "object", "required": [name], "properties": {name: {"anyOf": ways}}}
        if "prefixItems" not in part and (ways := self.ways_out(part.get("items"), Outline(), depth + 1)):
            yield {"type": "array", "minItems": 1, "prefixItems": [{"anyOf": ways}]}


def _declared_kinds(part: Schema) -> frozenset[str]:
    declared = part.get("type", list(ANY))
    kinds = frozenset(declared if isinstance(declared, list) else [declared])
    return kinds | {"integer"} if "number" in kinds else kinds
