"""An MCP call's result, as the server sent it, in the text that the model gets."""

import base64
import json
import re
from contextlib import suppress
from email.message import Message
from typing import Any

from minicpm_edge.errors import InputError
from minicpm_edge.files.text import decode

_TEXTUAL = re.compile(r"text/|.*(json|xml|yaml|toml|csv|sql|javascript|x-sh)\b|$", re.IGNORECASE)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _of_bytes(encoded: str, kind: str) -> str:
    if _TEXTUAL.match(kind):
        (header := Message())["content-type"] = kind
        with suppress(InputError, ValueError, LookupError):
            return decode(base64.b64decode(encoded), kind, header.get_content_charset())
    return f"[{len(encoded.rstrip('=')) * 3 // 4:,} bytes of {kind or 'binary data'}, which cannot be shown]"


def _of_part(part: Any, labelled: bool) -> str:
    """The text of one part of a result. A part of an unknown kind is given as its JSON."""
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "resource", "resource": dict(resource)}:
            text = resource["text"] if isinstance(resource.get("text"), str) else _of_part(resource, False)
            return f"{resource.get('uri')}:\n{text}" if labelled else text
        case {"type": "resource_link", "uri": uri}:
            return f"[A link to {part.get('name')}: {uri}] {part.get('description') or ''}".rstrip()
        case {"blob": str(encoded)} | {"type": "image" | "audio", "data": str(encoded)}:
            return _of_bytes(encoded, str(part.get("mimeType") or part.get("type") or ""))
    return _as_json(part)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _is_said(data: Any, parts: list[Any], texts: list[str]) -> bool:
    """Whether the text already has the structured data.

    Most servers send both, and wrap a plain value in an object under a key such as `result`.
    """
    values = list(map(_parsed, texts))
    meant = [data, *data.values()] if isinstance(data, dict) and len(data) == 1 else [data]
    return any(value in [*texts, *values, texts, values, parts, "\n".join(texts)] for value in meant)


def result_text(result: dict[str, Any]) -> str:
    content, data = result.get("content") or [], result.get("structuredContent", result.get("toolResult"))
    parts = content if isinstance(content, list) else [content]
    resources = sum(isinstance(part, dict) and part.get("type") == "resource" for part in parts)
    texts = [text for part in parts if (text := _of_part(part, labelled=resources > 1))]
    return "\n".join(texts if data is None or (texts and _is_said(data, parts, texts)) else [*texts, _as_json(data)])
