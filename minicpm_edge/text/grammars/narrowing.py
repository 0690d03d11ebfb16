"""A schema, rewritten with the keywords that llguidance enforces. The result may allow less, and never more."""

import hashlib
import json
from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

from llguidance import LLMatcher

from minicpm_edge.text.grammars.keywords import leads_back, parts, pointer
from minicpm_edge.text.grammars.negation import Negator, Outline
from minicpm_edge.text.grammars.patterns import MORE_FORMATS, ZODS_DURATION, pattern_of_names, without_lookaheads
from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.arguments import FORMATS, constants, is_number, matches, resolve

_AS_THEY_ARE = {"type", "enum", "const", "required", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"}
_AS_THEY_ARE |= {f"{end}{what}" for end in ("min", "max") for what in ("imum", "Length", "Items", "Properties")}
_OF_SCHEMAS = {"properties", "patternProperties", "additionalProperties", "items", "prefixItems", "additionalItems"}
_IN_PLACE = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependencies", "dependentSchemas"}
_NEVER = {"$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"}
# The largest float below 2**63. llguidance reads a bound as a float, and writes it out as a 64-bit integer.
_LARGEST = 2**63 - 1024
_MAX_COMBINATIONS, _MAX_ORDERED, _MAX_BRANCHES = 32, 5, 256
# The limit on pairs of overlapping oneOf branches, in a whole schema.
_MAX_RIVALS = 10_000


class UnenforceableError(Exception):
    def __init__(self, place: str, why: str) -> None:
        self.place, self.why = place, why


def complaint_about(schema: Any) -> str:
    return " ".join(LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema))).split())


def all_of(factors: list[Any]) -> Any:
    factors = [factor for factor in factors if factor not in (True, {})]
    return False if False in factors else {"allOf": factors} if len(factors) > 1 else next(iter(factors), True)


def _name_for(text: str) -> str:
    return f"#/$defs/{hashlib.blake2b(text.encode(errors='replace'), digest_size=8).hexdigest()}"


def _limits_a_string(part: Schema) -> bool:
    limits = {"enum", "const", "pattern", "minLength", "maxLength", "not", *_IN_PLACE}
    return bool(part.keys() & limits) or part.get("format") in FORMATS or "string" not in part.get("type", "string")


class Narrower:
    """With `loose`, a keyword that cannot be enforced is left out. Otherwise it is an error."""

    def __init__(self, root: Any, loose: bool) -> None:
        self._root, self._loose, self._negator = root, loose, Negator(root)
        self._rivals = 0
        self.untaken: dict[str, str] = {}  # For each branch that is left out, by its place: why it cannot be enforced.
        self._makers: dict[str, Callable[[], Any]] = {}  # Each makes one definition, when it is first needed.
        self._recursive: set[str] = set()
        self._definitions: dict[str, Any] = {}
        self._rewrites: dict[str, Callable[[Schema, str], Any]] = {
            "$ref": self._reference,
            "allOf": lambda part, place: self._join(self._inner(part, place, "allOf")),
            "anyOf": lambda part, place: self._any_of(list(parts({"anyOf": part["anyOf"]}, place))),
            "oneOf": self._one_of,
            "not": lambda part, place: self._outside(part["not"], part, pointer(place, "not")),
            "if": self._conditional,
            "pattern": self._pattern,
            "format": lambda part, place: MORE_FORMATS.get(str(part["format"]), True),
            "contains": self._contains,
            "uniqueItems": self._unique_items,
        }

    def definition(self, reference: str) -> Any:
        """What a `$ref` in a narrowed schema stands for."""
        if reference not in self._definitions:
            self._definitions[reference] = self._makers[reference]()
        return self._definitions[reference]

    def standalone(self, narrowed: Any) -> Schema:
        """A narrowed schema, with all the definitions that it refers to."""
        reached: dict[str, Any] = {}
        waiting = [narrowed]
        while waiting:
            part = waiting.pop()
            waiting += [inner for _, inner in parts(part, "")]
            if isinstance(part, dict) and "$ref" in part and (name := part["$ref"].rpartition("/")[2]) not in reached:
                reached[name] = self.definition(part["$ref"])
                waiting.append(reached[name])
        return {"$defs": reached} | (narrowed if isinstance(narrowed, dict) else {"allOf": [narrowed]})

    def narrow(self, part: Any, place: str) -> Any:
        if isinstance(part, bool):
            return part
        if not isinstance(part, dict):
            if self._loose:
                return True
            raise UnenforceableError(place, "it is not a schema")
        factors = [self._own_keywords(self._with_property_names(part, place), place)]
        for keyword in part:
            try:
                factors.append(self._rewrite(keyword, part, place))
            except UnenforceableError:
                if not self._loose:
                    raise
                if keyword == "oneOf":
                    factors.append(self._any_of(list(parts({keyword: part[keyword]}, place))))
        return self._join(factors)

    def _join(self, factors: list[Any]) -> Any:
        """llguidance cannot join anything to a recursive reference, so such a join becomes a definition of its own."""
        joined = all_of(factors)
        if not (isinstance(joined, dict) and any(map(self._is_recursive, joined.get("allOf", ())))):
            return joined
        name = _name_for(json.dumps(joined))
        self._makers[name] = lambda: all_of(list(map(self._opened, joined["allOf"])))
        self._recursive.add(name)
        return {"$ref": name}

    def _is_recursive(self, narrowed: Schema) -> bool:
        return narrowed.get("$ref") in self._recursive

    def _opened(self, narrowed: Any) -> Any:
        is_recursive = isinstance(narrowed, dict) and self._is_recursive(narrowed)
        return self._opened(self.definition(narrowed["$ref"])) if is_recursive else narrowed

    def _rewrite(self, keyword: str, part: Schema, place: str) -> Any:
        if keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            return self._dependencies(part[keyword], pointer(place, keyword))
        if keyword.startswith("unevaluated") and part[keyword] not in (True, {}):
            if keyword == "unevaluatedItems" or part.keys() & _IN_PLACE:
                raise UnenforceableError(place, f"{keyword} depends on which other schemas fit")
        elif keyword in _NEVER:
            raise UnenforceableError(place, f"{keyword} is not supported")
        return self._rewrites[keyword](part, place) if keyword in self._rewrites else True

    def _inner(self, part: Schema, place: str, keyword: str) -> list[Any]:
        return [self.narrow(inner, within) for within, inner in parts({keyword: part[keyword]}, place)]

    def _own_keywords(self, part: Schema, place: str) -> Schema:
        """Leaves out annotations. A format that we do not know counts as an annotation."""
        own = {keyword: value for keyword, value in part.items() if keyword in _AS_THEY_ARE}
        if "unevaluatedProperties" in part and not part.keys() & _IN_PLACE:
            part = {"additionalProperties": part["unevaluatedProperties"]} | part
        for keyword in (keyword for keyword in part if keyword in _OF_SCHEMAS):
            inner = self._inner(part, place, keyword)
            if keyword in ("properties", "patternProperties"):
                own[keyword] = dict(zip(part[keyword], inner, strict=True))
            else:
                own[keyword] = inner if isinstance(part[keyword], list) else inner[0]
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            if is_number(own.get(keyword)):
                own[keyword] = max(own[keyword], -_LARGEST) if "inimum" in keyword else min(own[keyword], _LARGEST)
        is_built_in = part.get("format") in FORMATS and part["format"] not in MORE_FORMATS
        return own | ({"format": part["format"]} if is_built_in else {})

    def _reference(self, part: Schema, place: str) -> Schema:
        if resolve(self._root, target := part["$ref"]) is None:
            why = f"its $ref {str(target)[:200]} points outside the schema or at nothing, and nothing is fetched"
            raise UnenforceableError(place, why)
        if (name := _name_for(target)) not in self._makers:
            self._makers[name] = lambda: self.narrow(resolve(self._root, target), target)
            self._recursive |= {name} if leads_back(self._root, target) else set()
        return {"$ref": name}

    def _any_of(self, branches: list[tuple[str, Any]], failed: Sequence[UnenforceableError] = ()) -> Any:
        """Leaves out branches that cannot be enforced.

        It refuses if only constants remain, because every answer would be one of them.
        """
        kept, given, failures = [], [], list(failed)
        for place, branch in branches:
            try:
                if (narrowed := self.narrow(branch, place)) is not False:
                    kept.append(narrowed)
                    given.append(branch)
            except UnenforceableError as failure:
                failures.append(failure)
        if failures and all(own.values or own.kinds <= {"null"} for own in map(self._negator.outline, given)):
            raise failures[0]
        self.untaken |= {failure.place: failure.why for failure in failures}
        return {"anyOf": kept} if len(kept) > 1 else next(iter(kept), False)

    def _one_of(self, part: Schema, place: str) -> Any:
        """Narrows each branch, and adds conditions that keep its values out of all the other branches."""
        branches, negator = list(parts({"oneOf": part["oneOf"]}, place)), self._negator
        listed = [negator.outline(branch).values or () for _, branch in branches]
        if all(listed) and len(set().union(*listed)) == sum(map(len, listed)):
            return self._any_of(branches)
        if len(branches) > _MAX_BRANCHES:
            raise UnenforceableError(place, f"oneOf has more than {_MAX_BRANCHES} branches")
        around, alone, overlapping = self._around(part), [], []
        for within, branch in branches:
            known = around & negator.outline(branch)
            rivals = [other for at, other in branches if at != within and not (known & negator.outline(other)).is_empty]
            self._rivals += len(rivals)
            if self._rivals > _MAX_RIVALS:
                raise UnenforceableError(place, "too many branches of oneOf overlap; anyOf would do")
            if (conditions := self._conditions([negator.ways_out(rival, known) for rival in rivals])) is not None:
                alone.append((within, {"allOf": [branch, *conditions]} if conditions else branch))
            else:
                overlapping.append(UnenforceableError(within, "it cannot be told from another branch; anyOf would do"))
        if not alone:
            raise UnenforceableError(place, "the branches of oneOf cannot be told apart; anyOf would do")
        return self._any_of(alone, overlapping)

    def _around(self, part: Schema) -> Outline:
        return self._negator.outline({key: part[key] for key in ("type", "properties", "required") if key in part})

    @staticmethod
    def _conditions(ways_out: list[list[Any]]) -> list[Any] | None:
        """One condition against each overlapping branch.

        llguidance multiplies alternatives out, so only a few may have any.
        """
        if not all(ways_out):
            return None
        conditions, room = {}, _MAX_COMBINATIONS
        for ways in ways_out:
            if json.dumps(ways[:1]) not in conditions:
                kept = ways[: 1 if "required" in ways[0] else room] if isinstance(ways[0], dict) else ways[:1]
                conditions[json.dumps(kept)], room = {"anyOf": kept}, room // len(kept)
        return list(conditions.values())

    def _outside(self, negated: Any, part: Schema, place: str) -> Any:
        if (self._negator.outline(negated) & self._around(part)).is_empty:
            return True
        ways = self._negator.ways_out(negated, self._around(part))
        if not ways and self.narrow(negated, place) is not True:
            raise UnenforceableError(place, "no value can be made to avoid what `not` or `if` describes")
        return self._any_of([(place, way) for way in ways])

    def _conditional(self, part: Schema, place: str) -> Any:
        then = {"allOf": [part["if"], part.get("then", True)]}
        ways_out = self._negator.ways_out(part["if"], self._around(part))
        otherwise = {"allOf": [{"anyOf": ways_out}, part.get("else", True)]}
        return self._any_of([(place, then), (place, otherwise)])

    def _dependencies(self, needs: Schema, place: str) -> Any:
        conditions = []
        for name, needed in needs.items():
            present = {"required": [name, *needed]} if isinstance(needed, list) else {"allOf": [needed]}
            conditions.append({"anyOf": [{"properties": {name: False}}, {"required": [name]} | present]})
        return self.narrow({"allOf": conditions}, place)

    def _pattern(self, part: Schema, place: str) -> Any:
        if part["pattern"] == ZODS_DURATION:
            return {"format": "duration"}
        patterns = [{"pattern": pattern} for pattern in without_lookaheads(part["pattern"])]
        if complaint := complaint_about({"anyOf": [{"type": "null"}, {"type": "string", "allOf": patterns}]}):
            raise UnenforceableError(
                place, f"its pattern is not supported ({complaint.rpartition('error: ')[2][:200]})"
            )
        return all_of(patterns)

    def _contains(self, part: Schema, place: str) -> Any:
        least = part.get("minContains", 1)
        if "maxContains" in part or least > _MAX_ORDERED:
            raise UnenforceableError(place, "contains cannot be counted")
        return {"minItems": least, "prefixItems": self._inner(part, place, "contains") * least}

    def _unique_items(self, part: Schema, place: str) -> Any:
        """Only a list of items from a small enum can be kept unique.

        Limiting any other list to one item would fit, but be a wrong answer.
        """
        if not part["uniqueItems"] or part.get("maxItems", 2) < 2:
            return True
        if not (values := self._listed(part.get("items"))) or len(values) > _MAX_ORDERED or "prefixItems" in part:
            raise UnenforceableError(place, f"uniqueItems holds only for items from an enum of up to {_MAX_ORDERED}")
        distinct = [value for at, value in enumerate(values) if value not in values[:at]]
        return {"enum": [list(order) for count in range(len(distinct) + 1) for order in permutations(distinct, count)]}

    def _behind(self, part: Any) -> Any:
        is_a_reference = isinstance(part, dict) and "$ref" in part and not part.keys() & (_AS_THEY_ARE - {"type"})
        return resolve(self._root, part["$ref"]) if is_a_reference else part

    def _listed(self, part: Any) -> list[Any]:
        return constants(found) if isinstance(found := self._behind(part), dict) else []

    def _with_property_names(self, part: Schema, place: str) -> Schema:
        """Rewrites `propertyNames` as the names, or a pattern for the names, that other properties may have."""
        names = self._behind(part.get("propertyNames", True))
        if names is not False and not (isinstance(names, dict) and _limits_a_string(names)):
            return part
        listed, others = self._listed(names), part.get("additionalProperties", True)
        pattern = pattern_of_names(names or {"pattern": "^$.^"})
        if part.get("patternProperties") or (pattern is None and not listed):
            if self._loose:
                return part
            raise UnenforceableError(place, "propertyNames holds only as an enum, a pattern, a length or a uuid")
        declared = dict.fromkeys(
            [*part.get("required", ()), *filter(lambda name: isinstance(name, str), listed)], others
        )
        fitting = {
            name: schema
            for name, schema in (part.get("properties", {}) | declared | part.get("properties", {})).items()
            if (name in listed or not listed) and matches(pattern or "", name)
        }
        patterned = {} if listed or not names else {pattern: others}
        return part | {"properties": fitting, "patternProperties": patterned, "additionalProperties": False}
