"""Grammars for a tool's arguments, in MiniCPM5's own call format. text/reply/calls.py parses what these allow."""

import json
import math
import operator
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, product
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from minicpm_edge.text.grammars.lark import quoted, searching, without
from minicpm_edge.text.grammars.limits import Budget, at_most
from minicpm_edge.text.grammars.narrowing import all_of, complaint_about
from minicpm_edge.text.grammars.schemas import Enforced
from minicpm_edge.text.prompt.declarations import CLOSED, Schema, parameters_of
from minicpm_edge.text.reply.arguments import (
    ANY,
    branches,
    constants,
    is_bare,
    kinds_of,
    matches,
    schema_of,
    schema_of_others,
)
from minicpm_edge.text.reply.calls import CDATA, CLOSE, END_PARAM, OPEN, PARAM, WRAPPING_NAMES

# One way to fit a schema: a list of parts, without references or unions, that must all hold.
Way = list[Schema]
_MAX_WAYS, _MAX_SETS_OF_ARGUMENTS, _MAX_CHARACTERS = 1000, 64, 3_000_000
# llguidance allows 65,535 symbols, and a rule here takes a few.
_MAX_RULES = 8000
# llguidance keeps this many bits for a rule, and each says whether one argument has been written.
_BITS = 64
_NAME = r"""[^\x00-\x20\s<>&"']([^\x00-\x1f<>&"']{0,100}[^\x00-\x20\s<>&"'])?"""
# Unquoted text that the parser would read as another type, if the argument may have that type.
_READ_AS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "[-+]?[0-9]+",
    "number": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
}


def _named(name: str) -> str:
    return quoted(f' name="{name}">')


def _either(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})" if options else ""


class CallGrammar:
    """Collects Lark rules. A tag may be written as its control token, or as the same letters in ordinary tokens."""

    def __init__(self, added: Mapping[str, int], budget: Budget) -> None:
        self._added, self._budget = added, budget
        self._names: dict[str, str] = {}  # of the rules, by their bodies
        self._characters = 0
        self.notices: list[str] = []

    @property
    def rules(self) -> list[str]:
        """The rules as text.

        In the rule for a set of arguments, `SELF` stands for the rule's name, which is known only later.
        """
        return [
            f"{name}::_: {body.replace('SELF', name)}" if name.startswith("arguments") else f"{name}: {body}"
            for body, name in self._names.items()
        ]

    def define(self, stem: str, body: str) -> str:
        if body not in self._names and stem.lower() != "free":
            self._characters += len(body)
            at_most("The set of tools", len(self._names) + 1, "rules or more in its grammar", _MAX_RULES)
            at_most("The set of tools", self._characters, "characters or more in its grammar", _MAX_CHARACTERS)
        return self._names.setdefault(body, f"{stem}_{len(self._names)}")

    def tag(self, text: str, allows_letters: bool = True) -> str:
        if text not in self._added:
            return quoted(text)
        return f"(<[{self._added[text]}]> | {quoted(text)})" if allows_letters else f"<[{self._added[text]}]>"

    def free(self, name: str) -> str:
        """The rule for a call with unconstrained arguments, from after its opening tag."""
        text = self.define("FREE", f"/(?s:.+)/ & {without(CLOSE)} & {without(OPEN)}")
        tags = [self.tag(tag, allows_letters=False) for tag in (PARAM, END_PARAM) if tag in self._added]
        rest = self.define("free", f"{_either([text, *tags])}* {self.tag(CLOSE, allows_letters=False)}")
        return f"{_named(name)} {rest}"

    def constrained(self, name: str, tool: Schema, strict: bool) -> str:
        """A tool that is not strict is constrained as far as it can be."""
        schema = Enforced(parameters_of(tool), f"The schema of the tool {name}", self._budget, loose=not strict)
        if strict:
            schema.check()
        elif place := schema.endless():
            raise schema.refuse(place, "no call could end")
        with schema.refusing():
            arguments = _Arguments(self, schema, strict, closed=tool.get(CLOSED) is True).rule()
        self.notices += schema.notices
        return f"{_named(name)} {arguments} {self.tag(CLOSE)}"


class _Arguments:
    def __init__(self, grammar: CallGrammar, schema: Enforced, strict: bool, closed: bool) -> None:
        self._grammar, self._schema, self._strict, self._closed = grammar, schema, strict, closed
        self._declaring = list(branches(schema.root, schema.root))
        self._of_references: dict[str, list[Way]] = {}

    def _cannot(self, why: str) -> None:
        if self._strict:
            raise self._schema.refuse("#", why)

    def _ways(self, part: Any) -> list[Way]:
        if isinstance(part, bool):
            return [[]] if part else []
        own = {keyword: value for keyword, value in part.items() if keyword not in ("$ref", "allOf", "anyOf")}
        factors = [[[own] if own else []], *map(self._ways, part.get("allOf", ()))]
        if "anyOf" in part:
            factors.append([way for branch in part["anyOf"] for way in self._ways(branch)])
        if reference := part.get("$ref"):
            if reference not in self._of_references:
                self._of_references[reference] = []  # A reference that leads back to itself adds no way.
                self._of_references[reference] = self._ways(self._schema.narrower.definition(reference))
            factors.append(self._of_references[reference])
        at_most("A tool's schema", math.prod(map(len, factors)), "alternatives for one value", _MAX_WAYS)
        return [list(chain(*chosen)) for chosen in product(*factors)]

    def rule(self) -> str:
        ways = [way for way in self._ways(self._schema.narrowed) if all("object" in kinds_of({}, p) for p in way)]
        at_most("A tool's schema", len(ways), "alternative sets of arguments", _MAX_SETS_OF_ARGUMENTS)
        if not (sets := _either(list(filter(None, map(self._one_set, ways))))):
            raise self._schema.refuse("#", "no arguments fit it")
        return sets

    def _one_set(self, way: Way) -> str:
        """The rule for each argument at most once, in any order.

        It is empty if a required argument cannot be written.
        """
        required = list(dict.fromkeys(name for part in way for name in part.get("required", ())))
        for part in way:
            if part.keys() & {"maxProperties", "enum", "const"} or part.get("minProperties", 0) > len(required):
                self._cannot(
                    "minProperties, maxProperties, enum and const cannot be enforced across a call's arguments"
                )
        # This includes the arguments of the other ways, because the parser finds an argument's type by its name alone.
        declared = (name for part in way + self._declaring for name in part.get("properties", ()))
        names = list(dict.fromkeys([*required, *declared]))
        written = {name: self._named_argument(way, name) for name in names}
        if not all(map(written.get, required)):
            return ""
        params = list(filter(None, written.values()))
        opening = self._grammar.tag(PARAM)
        counted, needed = params[:_BITS], min(len(required), _BITS)
        options = [f'"" %if is_ones([0:{needed}])' if needed else '""']
        options += [f"{opening} {param} SELF::set_bit({bit}) %if bit_clear({bit})" for bit, param in enumerate(counted)]
        # The parser ignores a second value for an argument, so these may repeat and need no bits.
        repeatable = [*params[max(_BITS, len(required)) :], *self._other_arguments(way, names)]
        if not counted:
            return f"({opening} {_either(repeatable)})*" if repeatable else '""'
        options += [f"{opening} {self._grammar.define('more', _either(repeatable))} SELF::_"] if repeatable else []
        return " ".join(
            [
                f"{self._grammar.define('arguments', ' | '.join(options))}::0x0",
                *(f"{opening} {param}" for param in params[_BITS : len(required)]),
            ]
        )

    def _argument(self, name: str, value: str) -> str:
        """The rule for one argument, from after its opening tag."""
        grammar = self._grammar
        return value and grammar.define("param", f"{name} {value} {grammar.tag(END_PARAM)}")

    def _named_argument(self, way: Way, name: str) -> str:
        if not re.fullmatch(_NAME, name):
            self._cannot(f"a tag cannot name the property {name[:100]!r}")
            return ""
        applying = []
        for part in way:
            own = [schema for pattern, schema in part.get("patternProperties", {}).items() if matches(pattern, name)]
            own += [part["properties"][name]] if name in part.get("properties", ()) else []
            applying += own or [part.get("additionalProperties", True)]
        return self._argument(_named(name), self._value(all_of(applying), schema_of(self._schema.root, name)))

    def _other_arguments(self, way: Way, names: list[str]) -> Iterator[str]:
        """The rules for undeclared arguments: those whose names match a pattern, and those that match none."""
        patterns = {pattern: searching(pattern) for part in way for pattern in part.get("patternProperties", ())}
        if self._closed or not all(patterns.values()):
            return
        taken = [f"~{_either(list(map(quoted, [*names, *WRAPPING_NAMES])))}"] if names else []
        for fitted in [*patterns, None]:
            schema = all_of(
                [p.get("patternProperties", {}).get(fitted, p.get("additionalProperties", True)) for p in way]
            )
            limits = [f"{'' if pattern == fitted else '~'}{spelled}" for pattern, spelled in patterns.items()]
            if value := self._value(schema, schema_of_others(self._schema.root, partial(operator.eq, fitted))):
                name = self._grammar.define("NAME", " & ".join([f"/{_NAME}/", *taken, *limits]))
                tagged = self._grammar.define("NAMED", f'" name=\\"" {name} "\\">"')
                yield self._argument(tagged, value)

    def _value(self, narrowed: Any, as_read: Schema) -> str:
        """The rule for a value, or an empty one if nothing fits.

        The parser will find the value's type from `as_read`.
        """
        root = self._schema.root
        kinds = kinds_of(root, as_read)
        if narrowed is False:
            return ""
        if not self._strict and complaint_about(self._schema.for_grammar(narrowed)):
            narrowed = True if kinds == ANY else {"type": sorted(kinds)}
        if is_bare(root, as_read):
            return _either([option for way in self._ways(narrowed) for option in self._bare(way, kinds)])
        if narrowed is True:
            return _either([*self._json(True), *self._text([r'/([^\[{"](?s:.*))?/'])])
        return _either(self._json(narrowed))

    def _json(self, narrowed: Any) -> list[str]:
        whole = self._schema.for_grammar(narrowed)
        return [] if complaint_about(whole) else [self._grammar.define("value", f"%json {json.dumps(whole)}")]

    def _text(self, limits: list[str]) -> list[str]:
        plain = self._grammar.define("PLAIN", " & ".join([*limits, "/[^<&]*/"]))
        inner = self._grammar.define("INNER", " & ".join([*limits, without("]]>")]))
        return [plain, self._grammar.define("DATA", f'{quoted(CDATA)} {inner} "]]>"')]

    def _bare(self, way: Way, kinds_as_read: frozenset[str]) -> list[str]:
        """The rule for a value that may be a string, which a call writes without quotes."""
        if listed := next(filter(None, map(constants, way)), None):
            return list(map(_written, _fitting(listed, self._schema.for_grammar(all_of(way)))))
        kinds = ANY.intersection(*(kinds_of({}, {"type": part.get("type")}) for part in way))
        others = sorted(kinds & kinds_as_read - {"string"})
        options = self._json(all_of([*way, {"type": others}])) if others else []
        if "string" not in kinds or any("format" in part for part in way) or not self._json_allows_a_string(way):
            return options
        limits = [f"~/\\s*({_READ_AS[kind]})\\s*/" for kind in sorted(kinds_as_read - {"string"})]
        for part in way:
            if part.keys() & {"minLength", "maxLength"}:
                limits.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
            if pattern := "pattern" in part and searching(part["pattern"]):
                limits.append(pattern)
            elif "pattern" in part:
                self._cannot(f"the pattern {part['pattern'][:100]} has an anchor that is not at an end")
        return self._text(limits) + options

    def _json_allows_a_string(self, way: Way) -> bool:
        return not complaint_about(self._schema.for_grammar(all_of([*way, {"type": "string"}])))


def _fitting(values: list[Any], schema: Schema) -> list[Any]:
    """The values that fit the schema. llguidance is the judge, so that the other keywords beside an enum hold too."""
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(json.dumps(schema)), log_level=0)
    fitting = []
    for value in values if not matcher.is_error() else ():
        trial, spelled = matcher.deep_copy(), list(json.dumps(value, ensure_ascii=False).encode())
        if trial.try_consume_tokens(spelled) == len(spelled) and trial.is_accepting():
            fitting.append(value)
    return fitting


def _written(value: Any) -> str:
    if not isinstance(value, str):
        return quoted(json.dumps(value))
    return quoted(f"{CDATA}{value}]]>" if re.search("[<&\n]", value) else value)
