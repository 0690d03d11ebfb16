"""JSON schemas that can be enforced. Any other is refused, with the keyword and its place."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from minicpm_edge.errors import InputError
from minicpm_edge.text.grammars.keywords import KEYWORDS, everywhere, parts
from minicpm_edge.text.grammars.limits import Budget
from minicpm_edge.text.grammars.narrowing import Narrower, UnenforceableError, complaint_about
from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.arguments import resolve

# This allows indentation, but not endless whitespace.
_WHITESPACE = {"whitespace_pattern": r"[ \n]{1,16}"}
_MAX_CANDIDATES, _MAX_NOTICES = 60, 5
_WRAPPED_IN = ("json_schema", "schema", "parameters", "input_schema")
_ANNOTATION = re.compile(
    r"(\$|x-|content[A-Z]).*|title|description|default|examples|id|definitions|format|\w+Only|deprecated"
)


def unwrapped(schema: Any) -> Any:
    """Takes a schema out of the objects that OpenAI's and Anthropic's requests wrap it in."""
    while isinstance(schema, dict) and schema.get("type") in (None, "json_schema") and "properties" not in schema:
        inner = next((schema[key] for key in _WRAPPED_IN if isinstance(schema.get(key), dict)), None)
        if inner is None or schema.keys() - {*_WRAPPED_IN, "type", "name", "strict", "description"}:
            break
        schema = inner
    return schema


class Enforced:
    """A checked copy of a schema, and the narrower one that stands for it in a grammar."""

    def __init__(self, schema: Any, what: str, budget: Budget, loose: bool = False) -> None:
        self._what, self.root = what, json.loads(json.dumps(schema))
        self._make_references_local()
        budget.schema(self.root, what)
        self.narrower = Narrower(self.root, loose)
        with self.refusing():
            self.narrowed = self.narrower.narrow(self.root, "#")

    @property
    def notices(self) -> list[str]:
        return [
            f"{self._what} has a branch at {place} that cannot be enforced, so no answer will take it: {why}."
            for place, why in list(self.narrower.untaken.items())[:_MAX_NOTICES]
        ]

    def refuse(self, place: str, why: str) -> InputError:
        return InputError(f"{self._what} cannot be enforced at {place}: {why}. Change or remove that part.")

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except UnenforceableError as failure:
            raise self.refuse(failure.place, failure.why) from None

    def _make_references_local(self) -> None:
        found = list(everywhere(self.root))
        named = {f"#{part['$anchor']}": place for place, part in found if "$anchor" in part}
        named |= {part[key]: place for place, part in found for key in ("$id", "id") if isinstance(part.get(key), str)}
        own = str(self.root.get("$id", "#")).rstrip("#") if isinstance(self.root, dict) else ""
        for _, part in found:
            if "$ref" in part and resolve(self.root, given := str(part["$ref"])) is None:
                part["$ref"] = named.get(given) or given.removeprefix(own) or "#"

    def for_grammar(self, narrowed: Any) -> Schema:
        with self.refusing():
            return self.narrower.standalone(narrowed) | {"x-guidance": _WHITESPACE}

    def _complaint(self, place: str) -> str:
        # Behind a $ref, llguidance treats a part that nothing satisfies as one that is never reached, and reports no
        # error.
        with self.refusing():
            narrowed = self.narrowed if place == "#" else self.narrower.narrow(resolve(self.root, place), place)
        return complaint_about(self.for_grammar(narrowed))

    def check_says_something(self) -> None:
        """Refuses an example of the answer that was given in place of its schema, because that would allow any JSON."""
        keys = self.root if self.narrowed is True and isinstance(self.root, dict) else ()
        if unknown := [key for key in keys if not (_ANNOTATION.fullmatch(key) or key in KEYWORDS)]:
            raise InputError(
                f"{self._what} limits nothing, since none of its keys ({', '.join(unknown)[:200]}) is a "
                'keyword that does. Give one such as {"type": "object", "properties": …}, or {} for any JSON.'
            )

    def check(self) -> None:
        place, complaint, tried = "#", self._complaint("#"), {"#"}
        # llguidance does not say where the error is. So descend for as long as an inner part gives the same error.
        while complaint and len(tried) < _MAX_CANDIDATES:
            here = resolve(self.root, place)
            candidates = [inner for inner, _ in parts(here, place)] + (
                [here["$ref"]] if isinstance(here, dict) and "$ref" in here else []
            )
            for candidate in [candidate for candidate in candidates if candidate not in tried][:_MAX_CANDIDATES]:
                tried.add(candidate)
                with suppress(InputError):  # An error here is in a part that the whole schema does not need.
                    if (found := self._complaint(candidate)) and _kind(found) == _kind(complaint):
                        place, complaint = candidate, found
                        break
            else:
                break
        if complaint:
            here = resolve(self.root, place)
            keywords = f" (its keywords are {', '.join(list(here)[:12])})" if isinstance(here, dict) else ""
            raise self.refuse(place, complaint.partition(" while processing")[0][:300].rstrip(".") + keywords)
        if endless := self.endless():
            raise self.refuse(endless, "its $ref leads to a value that must hold itself, so no reply could end")

    def endless(self) -> str | None:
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
