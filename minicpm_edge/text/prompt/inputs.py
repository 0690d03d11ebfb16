"""Checks what a caller gives as a prompt, and tells text, messages and token ids from each other. It needs no model."""

import reprlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from minicpm_edge.errors import InputError
from minicpm_edge.events import ModelInfo
from minicpm_edge.options import check_text, is_whole
from minicpm_edge.text.prompt.messages import HistoryEntry, entries_of
from minicpm_edge.text.prompt.window import LEAST_TOKENS, Window


class Size(NamedTuple):
    """The size of a prompt that does not fit. A prompt that is far too long is not tokenized."""

    amount: int
    unit: Literal["tokens", "messages", "characters"]

    @property
    def tokens(self) -> int | None:
        return self.amount if self.unit == "tokens" else None

    def __str__(self) -> str:
        return f"{'about ' if self.unit == 'characters' else ''}{self.amount:,} {self.unit}"


class Prompt(NamedTuple):
    """Messages, or else raw text, or else token ids."""

    entries: Sequence[HistoryEntry] = ()
    text: str | None = None  # raw
    ids: Sequence[int] = ()
    too_long: Size | None = None  # in place of those, if it was too large to be read
    window: Window | None = None  # of a chat, whose old turns may be left out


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
        return Prompt(too_long=Size(len(given), "tokens" if are_ids else "messages"))
    return Prompt(ids=check_ids(given, info.vocab_size, "The prompt")) if are_ids else Prompt(entries_of(given))
