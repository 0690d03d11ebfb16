"""The text to calibrate on: the user's own, or the model's replies to our prompts."""

import tomllib
from pathlib import Path
from typing import Any

from minicpm_edge.api.engine import Engine, open_session
from minicpm_edge.conversion.job import ProgressDisplay
from minicpm_edge.errors import InputError
from minicpm_edge.files.records import MAX_DATA_BYTES, each_read, holds_json, json_records
from minicpm_edge.files.text import read_text
from minicpm_edge.text.prompt.call_order import for_template
from minicpm_edge.text.prompt.messages import Message
from minicpm_edge.text.prompt.template import Template
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.values import valid_text

# Fewer tokens than this say too little about a matrix with thousands of inputs.
LEAST_TOKENS = 4096
_MOST_TOKENS, _SAMPLE_TOKENS, _REPLY_TOKENS = 16384, 512, 256
_PASSAGE_CHARACTERS = 1500
Passage = str | list[Message]


def _passages(record: Any) -> list[Passage]:
    """Reads the file formats that mlx-lm trains on."""
    record = record if isinstance(record, dict) else {"text" if isinstance(record, str) else "messages": record}
    if record.keys() >= {"prompt", "completion"}:
        said = zip(("user", "assistant"), (record["prompt"], record["completion"]), strict=True)
        return [for_template([{"role": role, "content": content} for role, content in said])]
    if record.get("messages"):
        return [for_template(record["messages"])]
    if not isinstance(text := record.get("text"), str):
        raise InputError("Give an object with text, with messages, or with a prompt and a completion.")
    text = valid_text(text).strip()
    return [text[start : start + _PASSAGE_CHARACTERS] for start in range(0, len(text), _PASSAGE_CHARACTERS)]


def read_passages(path: Path) -> list[Passage]:
    text = read_text(path, MAX_DATA_BYTES)
    records = json_records(path, text) if holds_json(path, text) else [("", text)]
    passages = [passage for own in each_read(path, records, _passages, "text to calibrate on") for passage in own]
    if not passages:
        raise InputError(f"{path} holds no text to calibrate on. Pass another file, or leave out --calibration.")
    return passages


def sampled(passages: list[Passage], tokenizer: Tokenizer, template: Template) -> list[list[int]]:
    """Takes samples from all over the file, if it has more than is needed."""
    samples, tokens = [], 0
    for at in sorted(range(len(passages)), key=lambda at: f"{at:032b}"[::-1]):  # 0, a half, a quarter, three quarters…
        passage = passages[at]
        ids = tokenizer.opening() + tokenizer.encode(passage) if isinstance(passage, str) else template.encode(passage)
        samples.append(ids[: 4 * _SAMPLE_TOKENS])
        if (tokens := tokens + len(samples[-1])) >= _MOST_TOKENS:
            break
    return list(filter(None, samples))


def written_by(model: Path, display: ProgressDisplay) -> list[list[int]]:
    """Each of our prompts in the model's template, with the start of its reply."""
    prompts = tomllib.loads((Path(__file__).parent / "prompts.toml").read_text(encoding="utf-8"))
    session = open_session({"model": model, "draft": "none"})
    with Engine(session) as engine:
        template, longest = session.prompter.template, min(_SAMPLE_TOKENS, engine.info.max_context // 2)
        asked = [
            template.encode([{"role": "user", "content": text}], think=kind == "reasoning" and template.can_think)
            for kind, texts in prompts.items()
            for text in texts
        ]
        streams = [
            engine.stream(ids[-longest:], temperature=1.0, top_p=0.95, seed=seed, max_tokens=_REPLY_TOKENS)
            for seed, ids in enumerate(asked)
        ]
        replies = [stream.wait().tokens for stream in display.track(streams, "Writing calibration text")]
    return [ids[-longest:] + reply for ids, reply in zip(asked, replies, strict=True)]
