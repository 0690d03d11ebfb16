"""A chat as Markdown, for reading."""

import json
from typing import Any

from minicpm_edge.text.history import for_template

MARK = "<!-- A chat saved by minicpm-edge -->"
_SPEAKERS = {"system": "System", "user": "You", "assistant": "Assistant", "tool": "Tool"}


def as_markdown(messages: list[dict[str, Any]]) -> str:
    parts = [MARK]
    for message in for_template(messages):
        parts.append(f"## {_SPEAKERS[message['role']]}")
        parts.append("\n".join(f"> {line}".rstrip() for line in message.get("reasoning_content", "").splitlines()))
        # A reply that was cut short inside code would turn all that follows into code.
        open_fence = sum(line.lstrip().startswith("```") for line in message["content"].splitlines()) % 2
        parts.append(message["content"].strip("\n") + "\n```" * open_fence)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        parts += [f"    {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return "\n\n".join(filter(None, parts)) + "\n"
