"""A tool's arguments, held to its schema in MiniCPM5's own call format. `text/calls.py` reads what this allows."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from minicpm_edge.text.arguments import constants, kinds_of, may_be_bare, resolve
from minicpm_edge.text.calls import CDATA, CLOSE, END_PARAM, OPEN, PARAM
from minicpm_edge.text.declarations import Schema, parameters_of
from minicpm_edge.text.grammars.schemas import Enforced, parts

ANY_TEXT = "/(?s:.*)/"
# On the object of arguments itself, each of these would tie one argument to another.
_ACROSS_ARGUMENTS = ("anyOf", "oneOf", "allOf", "minProperties", "maxProperties", "enum", "const", "patternProperties")
_OF_STRINGS = {"type", "enum", "const", "pattern", "minLength", "maxLength"}
_IN_A_PATTERN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _named(name: str) -> str:
    return quoted(f' name="{name}">')


def without(text: str) -> str:
    return f"~/(?s:.*){regex_to_lark(re.escape(text))}(?s:.*)/"


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and a grammar's matches the whole."""
    alternatives, depth = [list[str]()], 0
    for piece in _IN_A_PATTERN.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        alternatives.append([]) if piece == "|" and not depth else alternatives[-1].append(piece)
    ends = {"^": "", "$": ""}
    whole = (
        "(?s:.*)" * (pieces[:1] != ["^"]) + "".join(ends.get(p, p) for p in pieces) + "(?s:.*)" * (pieces[-1:] != ["$"])
        for pieces in alternatives
    )
    return f"/{regex_to_lark('|'.join(whole), 'dw')}/"


class CallGrammar:
    """Collects Lark rules. A tag is its control token, or the same letters spelled out."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self._added = added
        self.rules: list[str] = []

    def _define(self, stem: str, body: str) -> str:
        name = f"{stem}_{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def tag(self, text: str, may_be_spelled: bool = True) -> str:
        if text not in self._added:
            return quoted(text)
        return f"(<[{self._added[text]}]> | {quoted(text)})" if may_be_spelled else f"<[{self._added[text]}]>"

    def free(self, name: str) -> str:
        """What follows the opening tag."""
        text = self._define("FREE", f"/(?s:.+)/ & {without(CLOSE)} & {without(OPEN)}")
        tags = [self.tag(tag, may_be_spelled=False) for tag in (PARAM, END_PARAM) if tag in self._added]
        body = " | ".join([text, *tags])
        return self._define("call", f"{_named(name)} ({body})* {self.tag(CLOSE, may_be_spelled=False)}")

    def held(self, name: str, tool: Schema) -> str:
        schema = Enforced(parameters_of(tool), f"The schema of the tool {name}")
        schema.check()
        place, arguments = self._behind_references(schema, "#")
        for keyword in _ACROSS_ARGUMENTS:
            if keyword in arguments:
                raise schema.refuse(place, f"{keyword} cannot be held across a call's arguments")
        places = dict(
            zip(
                arguments.get("properties", {}),
                parts({"properties": arguments.get("properties", {})}, place),
                strict=True,
            )
        )
        required, params = arguments.get("required", []), []
        for key in [*places, *(key for key in required if key not in places)]:
            inner = places[key][0] if key in places else f"{place}/additionalProperties"
            if not key.strip() == key != "" or re.search("[<>&\"']", key):
                raise schema.refuse(inner, "properties that a tag cannot name")
            if resolve(schema.root, inner) is not False:
                param = f"{self.tag(PARAM)} {_named(key)} {self._value(schema, inner, key)} {self.tag(END_PARAM)}"
                params.append(param if key in required else f"({param})?")
        return self._define("call", " ".join([_named(name), *params, self.tag(CLOSE)]))

    def _behind_references(self, schema: Enforced, place: str) -> tuple[str, Schema]:
        found, seen = resolve(schema.root, place), set()
        while isinstance(found, dict) and place not in seen:
            seen.add(place)
            if "$ref" in found and not (_OF_STRINGS | {"properties", "required"}) & set(found):
                place = found["$ref"]
            elif len(found.get("allOf", ())) == 1 and not _OF_STRINGS & set(found):
                place += "/allOf/0"
            elif "$ref" in found:
                raise schema.refuse(place, "a $ref beside other constraints cannot be held in a call")
            found = resolve(schema.root, place)
        return place, found if isinstance(found, dict) else {}

    def _value(self, schema: Enforced, place: str, key: str) -> str:
        if resolve(schema.root, place) is None:
            return self._define("value", "%json {}")
        if not may_be_bare(schema.root, key):
            return self._define("value", f"%json {json.dumps(schema.part(place))}")
        return self._bare(schema, place, 0)

    def _bare(self, schema: Enforced, place: str, depth: int) -> str:
        """A value that may be a string, which a call writes without quotes."""
        place, part = self._behind_references(schema, place)
        kinds = kinds_of(schema.root, part)
        if "string" not in kinds:
            return self._define("value", f"%json {json.dumps(schema.part(place))}")
        unions = [key for key in ("anyOf", "oneOf", "allOf") if key in part]
        if unions:
            if unions[0] == "allOf" or len(unions) > 1 or depth > 8 or (_OF_STRINGS - {"type"}) & set(part):
                raise schema.refuse(place, f"{unions[-1]} beside other constraints cannot be held on a call's string")
            ways = (self._bare(schema, f"{place}/{unions[0]}/{n}", depth + 1) for n in range(len(part[unions[0]])))
            return f"({' | '.join(ways)})"
        if values := constants(part):
            return f"({' | '.join(map(_written, values))})"
        limits = [f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/"]
        limits += [_searching(part["pattern"])] if "pattern" in part else []
        plain = self._define("PLAIN", " & ".join([*limits, r"/[^<&]*/"]))
        inner = self._define("INNER", " & ".join([*limits, without("]]>")]))
        options = [plain, self._define("DATA", f'{quoted(CDATA)} {inner} "]]>"')]
        if others := sorted(kinds - {"string"} - ({"null"} if part.get("nullable") else set())):
            options.append(self._define("value", f"%json {json.dumps(part | {'type': others})}"))
        return f"({' | '.join(options)})"


def _written(value: Any) -> str:
    if not isinstance(value, str):
        return quoted(json.dumps(value))
    return quoted(f"{CDATA}{value}]]>" if re.search("[<&\n]", value) else value)
