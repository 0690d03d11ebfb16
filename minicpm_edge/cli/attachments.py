"""Files as part of a message."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minicpm_edge import ContextError, Engine, InputError, read_documents
from minicpm_edge.cli.console import say
from minicpm_edge.errors import how_to_get_context
from minicpm_edge.system_prompt import prepend_system
from minicpm_edge.text.prompt.attachments import Attachment

_LARGEST = 3
# The options that change the prompt's length. A schema is not among them, because it is not shown if it does not fit.
_OF_THE_PROMPT = ("tools", "think", "prefix", "raw")


def attach(paths: Sequence[str], encoding: str | None, attached: Sequence[Attachment] = ()) -> list[Attachment]:
    """Reads the files, and prints what was left out. A file whose name is already taken is named by its whole path."""
    if not paths:
        return []
    documents, taken = read_documents(*paths, encoding=encoding), {name for name, _ in attached}
    if not documents:
        why = f"{documents.notices[0]} Name a file to have it read." if documents.left_out else "Check the path."
        raise InputError(f"There is nothing to read in {', '.join(paths)}. {why}")
    for notice in documents.notices:
        say(notice, "yellow")
    named = (replace(each, name=os.path.abspath(each.path)) if each.name in taken else each for each in documents)
    return [Attachment(document.name, str(document)) for document in named]


def check_fit(
    engine: Engine, attached: Sequence[Attachment], rest: str, system: str | None, options: dict[str, Any]
) -> list[int]:
    """Raises unless this turn fits the context, and returns each attachment's tokens.

    Earlier turns can be left out, so they do not count.
    """
    if not attached:
        return []
    sizes, context = [len(engine.tokenize(text)) for _, text in attached], engine.info.max_context
    options = {name: value for name, value in options.items() if name in _OF_THE_PROMPT}
    prompt = rest if options.get("raw") else prepend_system([{"role": "user", "content": rest}], system)
    between = len(sizes) * len(engine.tokenize("\n\n"))
    if (total := sum(sizes) + between + engine.count_tokens(prompt, **options)) < context:
        return sizes
    largest = sorted(zip(sizes, (name for name, _ in attached), strict=True), reverse=True)[:_LARGEST]
    raise ContextError(
        f"With its files, the message has {total:,} tokens, and the context holds {context:,}. That is "
        f"{total - context + 1:,} too many, before any answer. "
        f"Largest: {', '.join(f'{name} ({size:,} tokens)' for size, name in largest)}. "
        "Attach less, or take a PDF's pages as in FILE.pdf:1-10. "
        + how_to_get_context(total, engine.info.longest_context),
        prompt_tokens=total,
        max_context=context,
    )
