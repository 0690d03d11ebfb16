"""Converts the values that Ollama accepts in a request into the forms that our fields take."""

import json
import math
import re
from contextlib import suppress
from typing import Any

from minicpm_edge import Engine, InputError
from minicpm_edge.server.dialects.base import field
from minicpm_edge.server.fields import Body
from minicpm_edge.server.refusal import RefusalError

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"(\d{{1,20}}(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
_LONGEST_SECONDS = 1e9
# Ollama cuts the fraction off these, since many clients keep all numbers as floats.
_WHOLE = ("num_predict", "top_k", "seed", "repeat_last_n")
# Ollama accepts any number for these.
_RANGES = {
    "temperature": (0, 100),
    **dict.fromkeys(["top_p", "min_p"], (0, 1)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], (-2, 2)),
    "top_k": (0, math.inf),
    "repeat_last_n": (-1, math.inf),
}
# For these, 0 or less means no penalty, or no limit.
_SWITCHED_OFF = {"repeat_penalty": 1, "num_predict": -1}
# Samplers that Ollama's clients still send, and that Ollama now ignores.
RETIRED = ("mirostat", "tfs_z", "typical_p", "penalize_newline")


def keep_alive(given: Any) -> float | None:
    """Seconds, or a duration in Go's syntax. A negative one means for ever."""
    if isinstance(given, str) and re.fullmatch(r"-?\d{1,20}", given):
        given = int(given)
    elif isinstance(given, str) and re.fullmatch(rf"[+-]?(?:{_PART}){{1,9}}", given):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, given))
        given = -seconds if given.startswith("-") else seconds
    if isinstance(given, bool) or not isinstance(given, int | float | None):
        raise RefusalError("keep_alive must be seconds, or a duration such as 5m or 1h30m.", param="keep_alive")
    return given if given is None else given if 0 <= given < _LONGEST_SECONDS else -1


def _option(name: str, value: Any) -> Any:
    if type(value) not in (int, float) or abs(value) == math.inf:
        return value
    value = int(value) if name in _WHOLE else value
    least, most = _RANGES.get(name, (-math.inf, math.inf))
    return _SWITCHED_OFF[name] if name in _SWITCHED_OFF and value <= 0 else min(max(value, least), most)


def options_of(body: Body) -> Body:
    return {name: _option(name, value) for name, value in field(body, "options", Body, {}).items()}


def message_of(given: Body) -> Body:
    """Go reads a missing string as an empty one, so clients leave empty ones out."""
    content = "" if given.get("content") is None else given["content"]
    return given | {"role": field(given, "role", str, "").lower(), "content": content}


def as_context(engine: Engine, messages: list[Body]) -> list[int]:
    """Clients only send `context` back.

    Ours is the token ids of the messages' JSON, so it can be cut at turns, as a chat is.
    """
    return engine.tokenize(json.dumps(messages, ensure_ascii=False).encode(errors="replace").decode())


def from_context(engine: Engine, ids: list[int]) -> list[Body]:
    """Ids that we did not write are read as Ollama reads them: as text before the prompt."""
    try:
        text = engine.detokenize(ids)
    except InputError:
        raise RefusalError(
            "context is not this model's. Leave it out to start a new conversation.", param="context"
        ) from None
    with suppress(ValueError, RecursionError):
        if isinstance(messages := json.loads(text), list) and all(isinstance(each, dict) for each in messages):
            return messages
    return [{"role": "user", "content": text}] if text else []
