"""A benchmark's prompts from a file, as public data sets lay them out: the question, and never its answer."""

from pathlib import Path
from typing import Any

from minicpm_edge.benchmark.workloads import BenchmarkPrompt
from minicpm_edge.errors import InputError
from minicpm_edge.files.records import each_read, read_records
from minicpm_edge.text.prompt.call_order import for_template
from minicpm_edge.text.values import valid_text

_CONVERSATIONS = ("messages", "conversations", "conversation", "prompt", "turns")
QUESTIONS = ("turns", "prompt", "question", "problem", "instruction", "query", "text", "input")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}


def _from_conversation(kind: str, items: list[dict[str, Any]]) -> BenchmarkPrompt:
    """It is measured at its last question. Arena-Hard's turns have no role, and ShareGPT's have other keys."""
    spoken = [(str(item.get("role") or item.get("from") or "user"), item) for item in items]
    renamed = [{"content": item.get("value")} | item | {"role": _SPEAKERS.get(role, role)} for role, item in spoken]
    messages = for_template(renamed)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise InputError("It holds no message from a user.")
    if all(message["role"] == "user" for message in messages):
        return BenchmarkPrompt.of(kind, *(message["content"] for message in messages))
    return BenchmarkPrompt(kind, messages)


def fields_of(record: Any) -> dict[str, Any]:
    record = {"prompt": record} if isinstance(record, str | list) else record
    return {str(key).strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def prompt_of(record: Any) -> BenchmarkPrompt:
    fields = fields_of(record)
    kind = str(fields.get("kind") or fields.get("category") or "custom")
    for items in map(fields.get, _CONVERSATIONS):
        if isinstance(items, list) and items and all(isinstance(item, dict) for item in items):
            return _from_conversation(kind, items)
    for key in QUESTIONS:
        turns = fields[key] if isinstance(fields.get(key), list) else [fields.get(key)]
        if turns and all(isinstance(turn, str) and turn.strip() for turn in turns):
            # Alpaca and Dolly keep the text that an instruction refers to in a separate field.
            about = [fields.get(name) for name in ("input", "context", "passage") if name != key]
            first = "\n\n".join(part for part in (turns[0], *about) if isinstance(part, str) and part.strip())
            return BenchmarkPrompt.of(kind, *map(valid_text, [first, *turns[1:]]))
    raise InputError(f"Give an object with messages, or with one of {', '.join(QUESTIONS)}.")


def read_prompts(path: Path) -> list[BenchmarkPrompt]:
    prompts = each_read(path, read_records(path, QUESTIONS), prompt_of, "a prompt")
    if not prompts:
        raise InputError(f"{path} has no prompts. Put one on each line.")
    return prompts
