"""A benchmark's prompts from a file, as public data sets lay them out: the question, and never its answer."""

import csv
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from minicpm_edge.benchmark.workloads import Prompt
from minicpm_edge.errors import InputError
from minicpm_edge.files.text import parse_json, read_text
from minicpm_edge.text.call_order import for_template
from minicpm_edge.text.values import valid_text

_CONVERSATIONS = ("messages", "conversations", "conversation", "prompt", "turns")
_QUESTIONS = ("turns", "prompt", "question", "problem", "instruction", "query", "text", "input")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_MAX_BYTES = 100_000_000


def _from_conversation(kind: str, items: list[dict[str, Any]]) -> Prompt:
    """It is measured at its last question. Arena-Hard's turns have no role, and ShareGPT's have other keys."""
    spoken = [(str(item.get("role") or item.get("from") or "user"), item) for item in items]
    renamed = [{"content": item.get("value")} | item | {"role": _SPEAKERS.get(role, role)} for role, item in spoken]
    messages = for_template(renamed)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise InputError("It holds no message from a user.")
    if all(message["role"] == "user" for message in messages):
        return Prompt.of(kind, *(message["content"] for message in messages))
    return Prompt(kind, messages)


def _from_record(record: Any) -> Prompt:
    record = {"prompt": record} if isinstance(record, str | list) else record
    fields = {str(key).strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    kind = str(fields.get("kind") or fields.get("category") or "custom")
    for items in map(fields.get, _CONVERSATIONS):
        if isinstance(items, list) and items and all(isinstance(item, dict) for item in items):
            return _from_conversation(kind, items)
    for key in _QUESTIONS:
        turns = fields[key] if isinstance(fields.get(key), list) else [fields.get(key)]
        if turns and all(isinstance(turn, str) and turn.strip() for turn in turns):
            # Alpaca and Dolly keep what the instruction is about apart from it.
            about = [fields.get(name) for name in ("input", "context", "passage") if name != key]
            first = "\n\n".join(part for part in (turns[0], *about) if isinstance(part, str) and part.strip())
            return Prompt.of(kind, *map(valid_text, [first, *turns[1:]]))
    raise InputError(f"Give an object with messages, or with one of {', '.join(_QUESTIONS)}.")


def _records(path: Path, text: str) -> list[tuple[str, Any]]:
    suffix, start = path.suffix.lower(), "".join(text[:200].split())
    if suffix in (".csv", ".tsv"):
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        try:
            rows = enumerate(csv.DictReader(io.StringIO(text.lstrip()), delimiter=delimiter), start=1)
            return [(f"Row {number}", row) for number, row in rows if any(row.values())]
        except csv.Error as cause:
            raise InputError(f"{path} is not valid CSV ({cause}). Save it as JSON Lines.") from None
    lines = [(f"Line {number}", line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if suffix not in (".jsonl", ".ndjson", ".json") and not start.startswith(('{"', '[{"')):
        return lines
    with suppress(ValueError, RecursionError):
        whole = json.loads(text)
        return [
            (f"Item {number}", item) for number, item in enumerate(whole if isinstance(whole, list) else [whole], 1)
        ]
    return [(where, parse_json(line, f"{where} of {path}", "Put one object on each line.")) for where, line in lines]


def read_prompts(path: Path) -> list[Prompt]:
    prompts = []
    for where, record in _records(path, read_text(path, _MAX_BYTES)):
        try:
            prompts.append(_from_record(record))
        except InputError as error:
            raise InputError(f"{where} of {path} is not a prompt. {error}") from None
    if not prompts:
        raise InputError(f"{path} has no prompts. Put one on each line.")
    return prompts
