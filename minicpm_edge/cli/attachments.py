"""Files as part of a message."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minicpm_edge import ContextError, Engine, InputError, read_documents
from minicpm_edge.cli.console import say
from minicpm_edge.errors import how_to_get_context
from minicpm_edge.system_prompt import prepend_system
from minicpm_edge.text.attachments import name_of

_LARGEST = 3
# A schema is not among them: where it has no room, it is not shown.
_OF_THE_PROMPT = ("tools", "think", "prefix", "raw")


def attach(paths: Sequence[str], encoding: str | None, attached: Sequence[str] = ()) -> list[str]:
    """It says what was left out. A name that another attachment has is given with more of its path."""
    if not paths:
        return []
    documents, taken = read_documents(*paths, encoding=encoding), set(map(name_of, attached))
    if not documents:
        why = f"{documents.notices[0]} Name a file to have it read." if documents.left_out else "Check the path."
        raise InputError(f"There is nothing to read in {', '.join(paths)}. {why}")
    for notice in documents.notices:
        say(notice, "yellow")
    return [
        str(replace(document, name=os.path.abspath(document.path)) if document.name in taken else document)
        for document in documents
    ]


def check_fit(
    engine: Engine, attached: Sequence[str], rest: str, system: str | None, options: dict[str, Any]
) -> list[int]:
    """The tokens of each. Earlier turns make way, so only this one counts."""
    if not attached:
        return []
    sizes, context = [len(engine.tokenize(text)) for text in attached], engine.info.max_context
    options = {name: value for name, value in options.items() if name in _OF_THE_PROMPT}
    prompt = rest if options.get("raw") else prepend_system([{"role": "user", "content": rest}], system)
    between = len(sizes) * len(engine.tokenize("\n\n"))
    if (total := sum(sizes) + between + engine.count_tokens(prompt, **options)) < context:
        return sizes
    largest = sorted(zip(sizes, map(name_of, attached), strict=True), reverse=True)[:_LARGEST]
    raise ContextError(
        f"With its files, the message has {total:,} tokens, and the context holds {context:,}. That is "
        f"{total - context + 1:,} too many, before any answer. "
        f"Largest: {', '.join(f'{name} ({size:,} tokens)' for size, name in largest)}. "
        "Attach less, or take a PDF's pages as in FILE.pdf:1-10. "
        + how_to_get_context(total, engine.info.longest_context)
    )
