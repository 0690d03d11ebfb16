"""Bounds on the work that llguidance is given. It recurses without a limit, and some inputs cost their size squared."""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from minicpm_edge.errors import InputError
from minicpm_edge.text.grammars.keywords import parts
from minicpm_edge.text.reply.arguments import resolve

T = TypeVar("T")
MAX_CHARACTERS, MAX_TOOLS_CHARACTERS, MAX_TOOLS = 200_000, 1_000_000, 1024
# The limits on a schema, after its references are followed.
MAX_DEPTH, MAX_PARTS = 150, 20_000
_MAX_NAMED = {"properties": 1000, "required": 1000, "patternProperties": 100}
# The limits on repeats, groups and classes: in one pattern or rule, and in all of a request's patterns together.
_MAX_OPERATORS, _MAX_OPERATORS_IN_ALL = 2000, 20_000
_IGNORING_CASE = re.compile(r"\(\?[a-z]*i")
_CASE_FOLDING_COST = 20
_IN_A_PATTERN = re.compile(r"(\\[A-Za-z]|[?*+{(\[])|\\.")
_IN_LARK = re.compile(
    r"""(?P<defined>^[ \t]*[?!]?[\w-]+)(?:\.\d+|::_)?(?:\[[^\]\n]*\])?[ \t]*:(?!:)|"(?:\\.|[^"\\\n])*"|(?://|\#)[^\n]*"""
    r"""|/(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)|(?P<schema>%json\s*)|(?P<name>[\w-]+)|(?P<operator>[?*+{(\[])""",
    re.MULTILINE,
)
_STACK_BYTES = 256 << 20
_sizing_a_stack = threading.Lock()


def on_a_deep_stack(work: Callable[[], T]) -> "Future[T]":
    """Runs the work on a thread with a large stack.

    A caller's stack may be small, and an overflow would end the process.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    with _sizing_a_stack:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="minicpm-edge grammar", daemon=False).start()
        finally:
            threading.stack_size(usual)
    return outcome


def at_most(what: str, count: int, things: str, limit: int) -> None:
    if count > limit:
        raise InputError(f"{what} has {count:,} {things}, and the limit is {limit:,}. Simplify it.")


class Budget:
    """What one request's schemas, patterns and grammars may cost together."""

    def __init__(self) -> None:
        self._patterns: set[str] = set()
        self._operators = self._parts = 0

    def pattern(self, pattern: str, what: str) -> int:
        count = sum(map(bool, _IN_A_PATTERN.findall(pattern)))
        count *= _CASE_FOLDING_COST if _IGNORING_CASE.search(pattern) else 1
        at_most(what, count, "repeats, groups and classes in a pattern", _MAX_OPERATORS)
        if pattern not in self._patterns:
            self._patterns.add(pattern)
            self._operators += count
            at_most(what, self._operators, "repeats, groups and classes in all", _MAX_OPERATORS_IN_ALL)
        return count

    def schema(self, root: Any, what: str) -> None:
        at_most(what, len(json.dumps(root)), "characters", MAX_CHARACTERS)
        known: dict[int, tuple[int, int]] = {}

        def measure(part: Any, depth: int) -> tuple[int, int]:
            """A schema's depth and its number of parts. A reference to an enclosing part adds nothing."""
            if isinstance(part, dict) and id(part) not in known and depth <= MAX_DEPTH:
                known[id(part)] = 0, 0
                self._own_keywords(part, what)
                inner = [child for _, child in parts(part, "")] + [resolve(root, part.get("$ref"))]
                heights, sizes = zip(*(measure(child, depth + 1) for child in inner), strict=True)
                known[id(part)] = 1 + max(heights), 1 + sum(sizes)
            height, size = known.get(id(part), (0, 0))
            at_most(what, depth + height, "levels or more once its references are followed", MAX_DEPTH)
            return height, size

        in_all = self._parts + measure(root, 0)[1]
        at_most(what, in_all, "parts once its references are followed", MAX_PARTS)
        self._parts = in_all

    def _own_keywords(self, part: dict[str, Any], what: str) -> None:
        for keyword, limit in _MAX_NAMED.items():
            if isinstance(part.get(keyword), dict | list):
                at_most(what, len(part[keyword]), f"names under {keyword}", limit)
        for pattern in (part.get("pattern"), *(part.get("patternProperties") or ())):
            if isinstance(pattern, str):
                self.pattern(pattern, what)

    def lark(self, grammar: str, what: str) -> None:
        """Counts a Lark grammar's cost. llguidance expands a terminal at every use, but not a rule."""
        at_most(what, len(grammar), "characters", MAX_CHARACTERS)
        uses: dict[str, list[str | int]] = {}
        current, at = uses.setdefault("", []), 0
        while found := _IN_LARK.search(grammar, at):
            at = found.end()
            if found["defined"]:
                current = uses.setdefault(found["defined"].strip(" \t?!"), [])
            elif found["pattern"]:
                current.append(self.pattern(("(?i)" if "i" in found["flags"] else "") + found["pattern"], what))
            elif found["schema"]:
                schema, at = json.JSONDecoder().raw_decode(grammar, at)
                self.schema(schema, what)
            elif found["name"] or found["operator"]:
                current.append(found["name"] or 1)

        @cache
        def size(name: str) -> int:
            expands = name.isupper()
            items = uses.pop(name, [])  # Removing it ends the recursion of a terminal that names itself.
            return sum(use if isinstance(use, int) else max(1, size(use) if expands else 0) for use in items)

        at_most(what, len(uses) - 1, "rules", _MAX_OPERATORS)
        for name in list(uses):
            at_most(what, size(name), f"names, repeats, groups and classes in {name[:50]}", _MAX_OPERATORS)
