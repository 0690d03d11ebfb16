"""A chat as Markdown, for reading."""

import json
import zlib
from typing import Any

from minicpm_edge.files.saving import Output
from minicpm_edge.text.prompt.call_order import for_template

_SPEAKERS = {"system": "System", "user": "You", "assistant": "Assistant", "tool": "Tool"}


def _mark(body: bytes) -> bytes:
    """The first line, which has a checksum.

    It shows whether the user has edited the file since, so that we do not replace it.
    """
    return b"<!-- A chat saved by minicpm-edge, %08x -->" % zlib.crc32(body)


def _is_unedited(data: bytes) -> bool:
    first, _, body = data.partition(b"\n\n")
    return first == _mark(body)


MARKDOWN_FILE = Output("a chat as /save left it", _is_unedited, mode=0o600)


def as_markdown(messages: list[dict[str, Any]]) -> bytes:
    parts = []
    for message in for_template(messages):
        parts.append(f"## {_SPEAKERS[message['role']]}")
        parts.append("\n".join(f"> {line}".rstrip() for line in message.get("reasoning_content", "").splitlines()))
        # A reply that was cut short inside code would turn all that follows into code.
        open_fence = sum(line.lstrip().startswith("```") for line in message["content"].splitlines()) % 2
        parts.append(message["content"].strip("\n") + ("\n```" if open_fence else ""))
        calls = [call["function"] for call in message.get("tool_calls", ())]
        parts += [f"    {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    body = ("\n\n".join(filter(None, parts)) + "\n").encode()
    return _mark(body) + b"\n\n" + body
