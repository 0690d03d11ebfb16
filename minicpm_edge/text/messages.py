"""Messages in OpenAI's shape, as other tools write them and as templates need them."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from minicpm_edge.errors import InputError
from minicpm_edge.events import Reply
from minicpm_edge.options import suggest

Message = dict[str, Any]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InputError(f"{where} has content {reprlib.repr(content)}. Give a string or a list of text parts.")
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            raise InputError(f"{where} has the part {reprlib.repr(part)}, but the model reads only text. Remove it.")
    return "".join(map(str, texts))


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{where} has a tool call with no function name. Give it as OpenAI's API does.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"{where} calls {function['name']} with arguments that are not a JSON object. Fix them.")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _for_template(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} is {reprlib.repr(message)}. Give a dict with a role and content.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} has the role {reprlib.repr(role)}. {suggest(str(role), _ROLES)}")
    if role == "tool" and isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is None and role != "assistant":
        raise InputError(f"{where} has no content. Give a string or a list of text parts.")
    plain: Message = {"role": _ROLES[role], "content": _text(content, where)}
    if role == "assistant":
        plain["reasoning_content"] = _text(message.get("reasoning_content") or message.get("reasoning"), where)
        if calls := message.get("tool_calls"):
            plain["tool_calls"] = [_tool_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    return plain


def for_template(messages: Sequence[Any]) -> list[Message]:
    """A checked copy in the one form that MiniCPM5's template neither drops nor crashes on."""
    if not isinstance(messages, list | tuple):
        raise InputError(f"The messages must be a list, not {reprlib.repr(messages)}.")
    return [_for_template(message, f"Message {number}") for number, message in enumerate(messages, start=1)]


def from_reply(reply: Reply) -> Message:
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in reply.tool_calls
        ]
    return message
