"""JSON schemas that can be enforced whole. Any other is refused, with the keyword and its place."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import LLMatcher

from minicpm_edge.errors import InputError
from minicpm_edge.text.arguments import resolve
from minicpm_edge.text.declarations import Schema

MAX_CHARACTERS = 200_000
# Room for an indented layout, and none for running away.
_WHITESPACE = {"whitespace_pattern": r"[ \n]{1,16}"}
_MAX_SUSPECTS = 200
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SINGLE = ("items", "additionalItems", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")


def parts(schema: Any, place: str) -> Iterator[tuple[str, Any]]:
    """The schemas directly inside one, each with its JSON pointer."""
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in _BY_NAME and isinstance(value, dict):
            for name, part in value.items():
                yield f"{place}/{keyword}/{name.replace('~', '~0').replace('/', '~1').replace('%', '%25')}", part
        elif keyword in _LISTS and isinstance(value, list):
            yield from ((f"{place}/{keyword}/{index}", part) for index, part in enumerate(value))
        elif keyword in _SINGLE:
            yield f"{place}/{keyword}", value


def everywhere(schema: Any, place: str = "#") -> Iterator[tuple[str, Schema]]:
    """A schema may be changed as it is met."""
    if isinstance(schema, dict):
        yield place, schema
        for inner, part in list(parts(schema, place)):
            yield from everywhere(part, inner)


class Enforced:
    """A checked copy of a schema, any part of which can be made a grammar."""

    def __init__(self, schema: Any, what: str) -> None:
        self._what, spelled = what, json.dumps(schema)
        if len(spelled) > MAX_CHARACTERS:
            raise InputError(
                f"{what} has {len(spelled):,} characters, and the limit is {MAX_CHARACTERS:,}. Simplify it."
            )
        self.root = json.loads(spelled)
        self._prepare()
        self._moved = json.loads(json.dumps(self.root))
        for _, part in everywhere(self._moved):
            if "$ref" in part:
                part["$ref"] = "#/$defs/whole" + part["$ref"][1:]

    def refuse(self, place: str, why: str) -> InputError:
        return InputError(f"{self._what} cannot be enforced at {place}: {why}. Change or remove that part.")

    def _prepare(self) -> None:
        found = list(everywhere(self.root))
        anchors = {f"#{part['$anchor']}": place for place, part in found if "$anchor" in part}
        own = str(self.root.get("$id", "#")).rstrip("#") if isinstance(self.root, dict) else ""
        for place, part in found:
            # The first would let a schema switch its own checks off.
            for keyword in ("x-guidance", "$id", "$anchor", "$schema"):
                part.pop(keyword, None)
            if part.get("uniqueItems") is False:
                del part["uniqueItems"]
            if "$ref" in part:
                given = str(part["$ref"])
                part["$ref"] = anchors.get(given) or given.removeprefix(own) or "#"
                if resolve(self.root, part["$ref"]) is None:
                    raise self.refuse(
                        place, f"its $ref {given[:200]} points outside the schema or at nothing, and nothing is fetched"
                    )

    def part(self, place: str = "#") -> Schema:
        return {"$defs": {"whole": self._moved}, "$ref": "#/$defs/whole" + place[1:], "x-guidance": _WHITESPACE}

    def _complaint(self, place: str) -> str:
        # Behind a $ref, the library takes a part that nothing satisfies for one that is merely never reached.
        found = resolve(self._moved, place)
        inline = found | {"$defs": {"whole": self._moved}} if isinstance(found, dict) else found
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(inline)))

    def check(self) -> None:
        place, complaint, tried = "#", self._complaint("#"), {"#"}
        # The library names no place, so go inwards for as long as a part has the same complaint.
        while complaint and len(tried) < _MAX_SUSPECTS:
            here = resolve(self.root, place)
            suspects = [inner for inner, _ in parts(here, place)] + (
                [here["$ref"]] if isinstance(here, dict) and "$ref" in here else []
            )
            for suspect in [suspect for suspect in suspects if suspect not in tried][:_MAX_SUSPECTS]:
                tried.add(suspect)
                found = self._complaint(suspect)
                if found and _kind(found) == _kind(complaint):
                    place, complaint = suspect, found
                    break
            else:
                break
        if complaint:
            here = resolve(self.root, place)
            keywords = f" (its keywords are {', '.join(list(here)[:12])})" if isinstance(here, dict) else ""
            raise self.refuse(place, " ".join(complaint.split())[:300].rstrip(".") + keywords)
        if endless := self._endless():
            raise self.refuse(endless, "its $ref leads to a value that must hold itself, so no reply could end")

    def _endless(self) -> str | None:
        """The place of a `$ref` that keeps every value of the schema from being finite."""
        found = list(everywhere(self.root))
        finite: set[int] = set()

        def ends(part: Any) -> bool:
            return part is not False and (not isinstance(part, dict) or id(part) in finite)

        count = -1
        refers = any("$ref" in part for _, part in found)
        while refers and count < len(finite):
            count = len(finite)
            for _, part in reversed(found):
                if id(part) not in finite and self._can_end(part, ends):
                    finite.add(id(part))
        if not refers or ends(self.root):
            return None
        return next((place for place, part in found if "$ref" in part and not ends(part)), "#")

    def _can_end(self, part: Schema, ends: Callable[[Any], bool]) -> bool:
        kinds = part.get("type", "any")
        needed = [resolve(self.root, part["$ref"])] if "$ref" in part else []
        needed += part.get("allOf", [])
        if kinds in ("object", ["object"]):
            needed += [part.get("properties", {}).get(name) for name in part.get("required", [])]
        if kinds in ("array", ["array"]):
            listed = part.get("prefixItems", [])
            needed += [*listed, part.get("items")][: part.get("minItems", 0)]
        return all(map(ends, needed)) and all(any(map(ends, part[key])) for key in ("anyOf", "oneOf") if key in part)


def _kind(complaint: str) -> str:
    return re.split(r"[:(]", complaint)[0]
