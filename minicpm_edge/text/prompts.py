"""What a caller gives as a prompt, told apart and checked. It needs no model."""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from minicpm_edge.errors import InputError
from minicpm_edge.events import ModelInfo
from minicpm_edge.options import check_text, is_whole
from minicpm_edge.text.messages import Entry, entries_of
from minicpm_edge.text.window import LEAST_TOKENS


class Prompt(NamedTuple):
    """One of these."""

    entries: Sequence[Entry] = ()
    text: str | None = None  # raw
    ids: Sequence[int] = ()
    too_long: str | None = None  # its size, where it was too large to be looked at


def check_ids(ids: Sequence[Any], vocab_size: int, what: str) -> list[int]:
    for item in ids:
        if not is_whole(item) or not 0 <= item < vocab_size:
            raise InputError(f"{what} holds {reprlib.repr(item)}. Token ids are 0 to {vocab_size - 1}.")
    return list(map(int, ids))


def read_prompt(given: Any, raw: bool, info: ModelInfo, most_items: int | None = None) -> Prompt:
    if isinstance(given, str):
        text = check_text(given, "The prompt")
        return Prompt(text=text) if raw else Prompt(entries_of([{"role": "user", "content": text}]))
    if not isinstance(given, list | tuple) or not given:
        raise InputError(f"The prompt is {reprlib.repr(given)}. Give a string, messages or token ids.")
    are_ids = is_whole(given[0])
    if len(given) >= (most_items or max(2, info.max_context // (1 if are_ids else LEAST_TOKENS))):
        return Prompt(too_long=f"{len(given):,} {'tokens' if are_ids else 'messages'}")
    return Prompt(ids=check_ids(given, info.vocab_size, "The prompt")) if are_ids else Prompt(entries_of(given))
