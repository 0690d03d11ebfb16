"""The grammar of a whole reply: a held answer, held calls, or a choice of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from minicpm_edge.errors import InputError
from minicpm_edge.text.calls import OPEN
from minicpm_edge.text.grammars.calls import CallGrammar, quoted, without
from minicpm_edge.text.grammars.schemas import MAX_CHARACTERS, Enforced


@dataclass(frozen=True)
class ReplyGrammar:
    source: str
    held_answer: bool
    held_tools: frozenset[str]


def _checked(name: str, lark: str) -> dict[str, str]:
    if len(lark) > MAX_CHARACTERS:
        raise InputError(f"{name} has {len(lark):,} characters, and the limit is {MAX_CHARACTERS:,}. Simplify it.")
    grammar = {"name": "answer", "lark_grammar": lark}
    if complaint := LLMatcher.validate_grammar(json.dumps({"grammars": [grammar]})):
        raise InputError(f"{name} cannot be enforced: {' '.join(complaint.split())[:300].rstrip('.')}. Correct it.")
    return grammar


def _answer(kind: str, given: Any) -> dict[str, Any]:
    if kind == "schema":
        schema = Enforced(given, "The schema")
        schema.check()
        return {"name": "answer", "json_schema": schema.part()}
    if kind == "regex":
        return _checked(kind, f"start: /{regex_to_lark(given, 'd')}/")
    return _checked(kind, f"start: ANSWER\nANSWER: {' | '.join(map(quoted, given))}" if kind == "choices" else given)


def reply_grammar(
    answer: tuple[str, Any] | None, tools: Mapping[str, Any], choice: str, think: bool, added: Mapping[str, int]
) -> ReplyGrammar:
    """`answer` is an option and its value. `choice` is `auto`, `required`, or `one` for a single call."""
    tags = {text: token for text, token in added.items() if text.strip("</>") in ("function", "param")}
    return _reply_grammar(json.dumps([answer, tools, choice, think, tags]))


@lru_cache(maxsize=64)
def _reply_grammar(asked: str) -> ReplyGrammar:
    answer, tools, choice, think, added = json.loads(asked)
    calls = CallGrammar(added)
    held = frozenset(name for name, tool in tools.items() if choice != "auto" or tool["function"].get("strict") is True)
    bodies = [calls.held(name, tool) if name in held else calls.free(name) for name, tool in tools.items()]
    rules = [f"body: {' | '.join(bodies)}", *calls.rules] if tools else []
    # Where text may stand in its place, only the control token opens a call.
    first, more = calls.tag(OPEN, may_be_spelled=choice != "auto"), f'("\\n" {calls.tag(OPEN)} body)*'
    grammars = [_answer(*answer)] if answer else []
    if choice != "auto":
        start, grammars = f"{first} body {more * (choice == 'required')}", []
    elif answer:
        start = f"(@answer | {first} body {more})" if tools else "@answer"
    else:
        start = f"TEXT? ({first} body {more})?"
        rules.append(f"TEXT: /(?s:.+)/ & {without(OPEN)}")
    layout = r"/\n{1,2}/?" if think and (answer or choice != "auto") else ""
    source = json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {layout} {start}", *rules])}, *grammars]})
    if complaint := LLMatcher.validate_grammar(source):
        raise InputError(f"The tools' schemas cannot be enforced: {' '.join(complaint.split())[:300]}. Simplify them.")
    return ReplyGrammar(source, held_answer=bool(grammars), held_tools=held)
