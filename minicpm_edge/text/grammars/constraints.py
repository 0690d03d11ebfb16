"""Which of a request's options constrain its reply. llguidance is imported only if one does."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from minicpm_edge.errors import InputError
from minicpm_edge.options import CONSTRAINTS, ResolvedOptions, suggest
from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.vocabulary import Vocabulary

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


class Grammars:
    """A cache of recent grammars. A cache hit shows in a request's timing, so each partition has its own cache."""

    def __init__(self, vocabulary: Vocabulary, added: Mapping[str, int]) -> None:
        self._added = added
        self._built = lru_cache(maxsize=64)(self._build)
        self.compiling = lru_cache(maxsize=32)(vocabulary.start_compiling)

    def clear(self) -> None:
        self._built.cache_clear()
        self.compiling.cache_clear()

    def of(self, options: ResolvedOptions, tools: dict[str, Schema], choice: str) -> "ReplyGrammar | None":
        answers = [(name, getattr(options, name)) for name in CONSTRAINTS if getattr(options, name) is not None]
        if len(answers) > 1:
            raise InputError(
                f"{answers[0][0]} and {answers[1][0]} each constrain the whole answer. Give only one of them."
            )
        if not (answers or choice != "auto" or any(tool["function"].get("strict") is True for tool in tools.values())):
            return None
        try:
            asked = json.dumps([next(iter(answers), None), tools, choice, options.think], allow_nan=False)
        except (TypeError, ValueError) as cause:
            raise InputError(f"The schema is not valid ({type(cause).__name__}: {cause}). Correct it.") from None
        return self._built(asked)

    def _build(self, asked: str) -> "ReplyGrammar":
        from minicpm_edge.text.grammars.reply import reply_grammar

        answer, tools, choice, think = json.loads(asked)
        return reply_grammar(answer, tools, choice, think, self._added)
