"""The grammar of a whole reply: a constrained answer, constrained calls, or a choice of them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from minicpm_edge.errors import InputError
from minicpm_edge.text.grammars.calls import CallGrammar
from minicpm_edge.text.grammars.lark import quoted, without
from minicpm_edge.text.grammars.limits import (
    MAX_CHARACTERS,
    MAX_TOOLS,
    MAX_TOOLS_CHARACTERS,
    Budget,
    at_most,
    on_a_deep_stack,
)
from minicpm_edge.text.grammars.schemas import Enforced, unwrapped
from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.calls import OPEN

# What walking a schema raises where a keyword's value has the wrong type.
_MALFORMED = (TypeError, ValueError, AttributeError, LookupError, OverflowError, RecursionError)


@dataclass(frozen=True)
class ReplyGrammar:
    source: str
    constrained_answer: bool
    constrained_tools: frozenset[str]
    notices: tuple[str, ...]


def _complaint(grammars: list[dict[str, Any]]) -> str:
    return " ".join(LLMatcher.validate_grammar(json.dumps({"grammars": grammars})).split())[:300].rstrip(".")


def _answer(kind: str, given: Any, budget: Budget, notices: list[str]) -> dict[str, Any]:
    if kind == "schema":
        schema = Enforced(unwrapped(given), "The schema", budget)
        schema.check_says_something()
        schema.check()
        grammar = {"name": "answer", "json_schema": schema.for_grammar(schema.narrowed)}
        notices += schema.notices
        return grammar
    if kind == "choices":
        lark = f"start: ANSWER\nANSWER: {' | '.join(map(quoted, given))}"
    elif kind == "regex":
        budget.pattern(given, kind)
        lark = f"start: /{regex_to_lark(given, 'd')}/"
    else:
        budget.lark(lark := given, kind)
    at_most(kind, len(lark), "characters", MAX_CHARACTERS)
    if complaint := _complaint([grammar := {"name": "answer", "lark_grammar": lark}]):
        raise InputError(f"{kind} cannot be enforced: {complaint}. Correct it.")
    return grammar


def _is_strict(tool: Schema) -> bool:
    return tool["function"].get("strict") is True


def _calls(tools: Mapping[str, Schema], loosely: bool, calls: CallGrammar) -> tuple[list[str], frozenset[str]]:
    """The rules, and the tools that they constrain: the strict ones, and with `loosely` all others that can be."""
    strict = {name: tool for name, tool in tools.items() if _is_strict(tool)}
    room = MAX_TOOLS_CHARACTERS - len(json.dumps(strict))
    at_most("The set of strict tools", MAX_TOOLS_CHARACTERS - room, "characters", MAX_TOOLS_CHARACTERS)
    constrained = {name: calls.constrained(name, tool, strict=True) for name, tool in strict.items()}
    for name, tool in tools.items():
        if loosely and name not in strict and (room := room - len(json.dumps(tool))) > 0:
            with suppress(InputError, *_MALFORMED):
                constrained[name] = calls.constrained(name, tool, strict=False)
    bodies = [constrained.get(name) or calls.free(name) for name in tools]
    return [f"body: {' | '.join(bodies)}", *calls.rules] if tools else [], frozenset(constrained)


def reply_grammar(
    answer: tuple[str, Any] | None, tools: Mapping[str, Any], choice: str, think: bool, added: Mapping[str, int]
) -> ReplyGrammar:
    """`answer` is an option and its value. `choice` is `auto`, `required`, or `one` for a single call."""
    at_most("The request", len(tools), "tools", MAX_TOOLS)
    tags = {text: token for text, token in added.items() if text.strip("</>") in ("function", "param")}
    try:
        return on_a_deep_stack(lambda: _build(answer, tools, choice, think, tags)).result()
    except _MALFORMED as cause:
        raise InputError(f"The schema or grammar is not valid ({type(cause).__name__}: {cause}). Correct it.") from None


def _build(
    answer: tuple[str, Any] | None,
    tools: Mapping[str, Schema],
    choice: str,
    think: bool,
    added: dict[str, int],
    loosely: bool = True,
) -> ReplyGrammar:
    notices: list[str] = []
    grammars = [_answer(*answer, Budget(), notices)] if answer else []
    calls = CallGrammar(added, Budget())
    rules, constrained = _calls(tools, loosely and choice != "auto", calls)
    first = calls.tag(OPEN, allows_letters=False)  # Only the marker token opens a call.
    more = f'("\\n" {first} body)*'
    if choice != "auto":
        start, grammars = f"{first} body {(more if choice == 'required' else '')}", []
    elif answer:
        start = f"(@answer | {first} body {more})" if tools else "@answer"
    else:
        start = f"TEXT? ({first} body {more})?"
        rules.append(f"TEXT: /(?s:.+)/ & {without(OPEN)}")
    layout = r"/\n{1,2}/?" if think and (answer or choice != "auto") else ""
    whole = [{"lark_grammar": "\n".join([f"start: {layout} {start}", *rules])}, *grammars]
    if complaint := _complaint(whole):
        # Together the tools exceed a limit, so only the strict ones are constrained.
        if loosely and not all(_is_strict(tools[name]) for name in constrained):
            return _build(answer, tools, choice, think, added, loosely=False)
        raise InputError(f"The tools' schemas cannot be enforced: {complaint}. Simplify them.")
    return ReplyGrammar(json.dumps({"grammars": whole}), bool(grammars), constrained, (*notices, *calls.notices))
