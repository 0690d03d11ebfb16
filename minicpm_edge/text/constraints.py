"""Which of a request's options constrain its reply. llguidance is imported only if one does."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from minicpm_edge.errors import InputError
from minicpm_edge.options import CONSTRAINTS, ResolvedOptions, suggest
from minicpm_edge.text.declarations import Schema

if TYPE_CHECKING:
    from minicpm_edge.text.grammars.reply import ReplyGrammar


def choose_tools(tools: dict[str, Schema], choice: str | Mapping[str, str]) -> tuple[dict[str, Schema], str]:
    """The tools that may be called, and whether that is `auto`, `required`, or for exactly `one` call."""
    if choice in ("auto", "none"):
        return tools if choice == "auto" else {}, "auto"
    if not tools:
        raise InputError("tool_choice asks for a call, and there are no tools. Pass tools, or leave it out.")
    if choice == "required":
        return tools, "required"
    name = choice if isinstance(choice, str) else choice["name"]
    if name not in tools:
        raise InputError(f"tool_choice names {name[:100]!r}, which is not among the tools. {suggest(name, tools)}")
    return {name: tools[name]}, "one"


def grammar_for(
    options: ResolvedOptions, tools: dict[str, Schema], choice: str, added: Mapping[str, int]
) -> "ReplyGrammar | None":
    answers = [(name, getattr(options, name)) for name in CONSTRAINTS if getattr(options, name) is not None]
    if len(answers) > 1:
        raise InputError(f"{answers[0][0]} and {answers[1][0]} each constrain the whole answer. Give only one of them.")
    if not answers and choice == "auto" and not any(tool["function"].get("strict") is True for tool in tools.values()):
        return None
    from minicpm_edge.text.grammars.reply import reply_grammar

    return reply_grammar(next(iter(answers), None), tools, choice, options.think, added)
