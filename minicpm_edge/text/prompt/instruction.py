"""What the model is told of the schema or the choices that constrain its answer."""

import json
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from minicpm_edge.options import ResolvedOptions
from minicpm_edge.text.prompt.messages import Message

_ADDED_BY_LIBRARIES = re.compile(r"""["'](title|additionalProperties)["']: ?("[^"]*"|'[^']*'|[fF]alse)""")


class Instruction(NamedTuple):
    text: str
    variants: list[str]  # a prompt that already contains one of these needs no instruction

    def added_to(self, messages: list[Message]) -> list[Message]:
        """Adds it after the last question, so that everything before it, such as a long document, is still a cached
        prefix.
        """
        asking = [at for at, message in enumerate(messages) if message["role"] in ("system", "user")]
        said = _words("\n".join(messages[at]["content"] for at in asking))
        if not asking or any(words.strip() and words in said for words in map(_words, self.variants)):
            return messages
        at = max(asking, key=lambda at: (messages[at]["role"] == "user", at))
        longer = messages[at] | {"content": f"{messages[at]['content']}\n\n{self.text}"}
        return [*messages[:at], longer, *messages[at + 1 :]]


def _words(text: str) -> str:
    """The text's words alone.

    They are the same for JSON at any indent and for Python's repr, and for any way to list choices.
    """
    words = (word for word in re.findall(r"\w+", _ADDED_BY_LIBRARIES.sub("", text).casefold()) if word != "or")
    return f" {' '.join(words)} "


def _of_schema(given: Any) -> Instruction | None:
    from minicpm_edge.text.grammars.schemas import unwrapped
    from minicpm_edge.text.prompt.outline import outline

    schema = unwrapped(given)
    if schema in (True, {}, {"type": "object"}):
        return None
    # Libraries that write a schema into the prompt often leave out what surrounds its properties.
    core = schema.get("properties") or schema
    variants = [json.dumps(core, ensure_ascii=a, sort_keys=s) for a, s in product((False, True), repeat=2)]
    text = outline(schema) or f"Answer in JSON that fits this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    return Instruction(text, variants)


def _of_choices(choices: Sequence[str]) -> Instruction:
    listed = ", ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return Instruction(f"Answer with exactly one of: {listed}", [" ".join(choices)] if len(choices) > 1 else [])


def instruction_for(options: ResolvedOptions) -> Instruction | None:
    """The options' grammar must have been built already, so that the schema is known to be valid."""
    if options.choices:
        return _of_choices(options.choices)
    return None if options.schema is None else _of_schema(options.schema)
