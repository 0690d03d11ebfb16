"""Messages as the OpenAI, Anthropic and Ollama packages keep them, made into the one form that templates take."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from minicpm_edge.errors import InputError
from minicpm_edge.events import Reply, ToolCall
from minicpm_edge.limits import measure
from minicpm_edge.options import suggest
from minicpm_edge.text.values import STRICT_JSON, as_data, map_strings, valid_text

Message = dict[str, Any]
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEXT_KEYS |= {"summary_text": "text", "reasoning_text": "text", "tool_reference": "tool_name"}
_UNREADABLE = re.compile(r"image|audio|video|file|document|resource|upload")
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


@dataclass
class Piece:
    """One message for the template, with the ids that decide its place among the others."""

    message: Message
    call_ids: list[Any] = field(default_factory=list)
    answers: tuple[Any, Any] = (None, None)  # a result's call id, and its tool's name
    fragment: bool = False  # the Responses API keeps a reply's reasoning, text and calls as separate items


class HistoryEntry:
    """One item of a history, as the messages that it holds."""

    def __init__(self, given: Any, number: int) -> None:
        self._where = f"Message {number}"
        self.pieces: list[Piece] = []
        self.notices: list[str] = []
        self.unreadable: str | None = None  # the kind of a part that a user gave and the model cannot read
        self.given = item = as_data(given, self._where)
        if not isinstance(item, dict):
            raise InputError(f"{self._where} is {reprlib.repr(given)}. Give a dict with a role and content.")
        if (valid := map_strings(item, valid_text)) != item:
            self._note("holds half a character, which the model reads as \ufffd")
        self.continued = valid.get("prefix") is True and valid.get("role") == "assistant"
        self._read_item(valid) if "role" not in valid and "type" in valid else self._read_message(valid)

    @property
    def is_question(self) -> bool:
        return [piece.message["role"] for piece in self.pieces] == ["user"]

    def _note(self, what: str) -> None:
        self.notices.append(f"{self._where} {what}.")

    def _read_item(self, item: Message) -> None:
        kind = str(item["type"])
        if kind in ("function_call", "custom_tool_call"):
            self._add_reply("", "", [item], fragment=True)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self._add_result(item.get("output"), item.get("call_id"), None)
        elif kind == "reasoning":
            self._add_reply("", self._text(item.get("content") or item.get("summary")), [], fragment=True)
        elif kind == "item_reference":
            raise InputError(
                f"{self._where} is an item_reference, and no reply is stored for it to name. "
                "Send the item itself, as clients do with store set to false."
            )
        elif kind.endswith(("_call", "_output", "compaction")):
            self._note(f"is a {kind}, which the model cannot read, so it is left out")
        else:
            raise InputError(f"{self._where} has the type {reprlib.repr(kind)} and no role. Give a role and content.")

    def _read_message(self, message: Message) -> None:
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or role not in _ROLES:
            raise InputError(f"{self._where} has the role {reprlib.repr(role)}. {suggest(str(role), _ROLES)}")
        if _ROLES[role] == "tool":
            self._add_result(content, message.get("tool_call_id"), message.get("tool_name") or message.get("name"))
            return
        if content is None and role != "assistant" and not message.get("images"):
            raise InputError(f"{self._where} has no content. Give a string or a list of text parts.")
        if message.get("name"):
            self._note("has a speaker's name, which the model's template has no place for")
        parts = self._parts(content) + [{"type": kind} for kind in ("images", "audio") if message.get(kind)]
        if role == "assistant":
            self._read_reply(message, parts)
            return
        for result in _taken(parts, "tool_result"):
            self._add_result(result.get("content"), result.get("tool_use_id"), None, result.get("is_error") is True)
        if parts or not self.pieces:
            listed = {"attachments": message["attachments"]} if isinstance(message.get("attachments"), list) else {}
            self.pieces.append(Piece({"role": _ROLES[role], "content": self._text(parts, by_user=True)} | listed))

    def _read_reply(self, message: Message, parts: list[Any]) -> None:
        calls = message.get("tool_calls") or message.get("function_call") or []
        calls = (calls if isinstance(calls, list) else [calls]) + _taken(parts, "tool_use")
        thoughts = [message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")]
        thoughts += [part.get("thinking") for part in _taken(parts, "thinking")]
        reasoning = "\n".join(filter(None, map(self._text, thoughts)))
        text = self._text(parts) or self._text(message.get("refusal"))
        if not reasoning and (inline := _INLINE_REASONING.match(text)):
            reasoning, text = inline[1].strip("\n"), text[inline.end() :]
        self._add_reply(text, reasoning, calls)

    def _add_reply(self, text: str, reasoning: str, calls: list[Any], fragment: bool = False) -> None:
        message: Message = {"role": "assistant", "content": text, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        self.pieces.append(Piece(message, [call.get("call_id") or call.get("id") for call in calls], fragment=fragment))

    def _call(self, call: Any) -> Message:
        function = call.get("function") or call.get("custom") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{self._where} has a tool call with no function name. Give it as OpenAI's API does.")
        given = function.get("arguments") or function.get("input") or {}
        literal = given if isinstance(given, str) else json.dumps(given, default=str, skipkeys=True)
        try:
            arguments = STRICT_JSON.decode(literal)
            measure(arguments, self._where)
        except (ValueError, RecursionError, InputError):
            arguments = None
        if not isinstance(arguments, dict):
            self._note(f"calls {function['name']} with arguments that are not a JSON object, so they are shown as text")
            arguments = {"arguments": literal}
        return {
            "type": "function",
            "function": {"name": function["name"], "arguments": map_strings(arguments, valid_text)},
        }

    def _add_result(self, content: Any, call_id: Any, name: Any, failed: bool = False) -> None:
        """A list counts as content parts only if each item has a part's type. Anything else is the tool's own data."""
        if (
            content is None
            or isinstance(content, str)
            or (isinstance(content, list) and content and all(map(_is_part, content)))
        ):
            text = self._text(content)
        else:
            text = json.dumps(content, ensure_ascii=False, default=str, skipkeys=True)
        if failed and not text.lower().startswith("error"):
            text = f"Error: {text}"
        self.pieces.append(Piece({"role": "tool", "content": text}, answers=(call_id, name)))

    def _parts(self, content: Any) -> list[Any]:
        if content is None or isinstance(content, str) or _is_part(content):
            return [content] if content else []
        if not isinstance(content, list):
            raise InputError(
                f"{self._where} has content {reprlib.repr(content)}. Give a string or a list of text parts."
            )
        return list(content)

    def _text(self, content: Any, by_user: bool = False) -> str:
        texts = []
        for part in self._parts(content):
            if not isinstance(part, str | dict):
                raise InputError(
                    f"{self._where} has the part {reprlib.repr(part)}, but the model reads only text. Remove it."
                )
            if (text := _text_of(part)) is None:
                assert isinstance(part, dict)
                kind = str(part.get("type", "part"))[:40]
                self.unreadable = kind if by_user else self.unreadable
                self._note(f"holds a part of type {kind}, which the model cannot read")
                text = "" if kind == "redacted_thinking" else f"[{kind} left out: the model can read only text]"
            texts.append(text)
        return "\n".join(filter(None, texts))

    def refuse_unreadable(self) -> None:
        if self.unreadable:
            raise InputError(
                f"{self._where} has a part of type {self.unreadable}, but the model reads only text. Remove it."
            )


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        return False
    carries = {"source", "data", "uri", "file_id", "file_data", "file_url", "image_url", kind}
    return _TEXT_KEYS.get(kind) in part or bool(_UNREADABLE.search(kind) and carries & set(part))


def _text_of(part: str | Message) -> str | None:
    if isinstance(part, str):
        return part
    source, resource = part.get("source"), part.get("resource")
    if isinstance(source, dict) and source.get("type") == "text":
        text = source.get("data")
    else:
        text = (resource if isinstance(resource, dict) else part).get(_TEXT_KEYS.get(str(part.get("type")), "text"))
    return text if isinstance(text, str) else None


def _taken(parts: list[Any], kind: str) -> list[Message]:
    """Removes the parts of this type from the list, and returns them."""
    taken = [part for part in parts if isinstance(part, dict) and part.get("type") == kind]
    if taken:
        parts[:] = [part for part in parts if not (isinstance(part, dict) and part.get("type") == kind)]
    return taken


def entries_of(messages: Sequence[Any], first_number: int = 1) -> list[HistoryEntry]:
    if not isinstance(messages, list | tuple):
        raise InputError(f"The messages must be a list, not {reprlib.repr(messages)}.")
    return [HistoryEntry(message, number) for number, message in enumerate(messages, start=first_number)]


def call_record(call: ToolCall) -> Mapping[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def from_reply(reply: Reply, calls: Sequence[ToolCall], prefix: str = "") -> Message:
    message: Message = {"role": "assistant", "content": prefix + reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if calls:
        message["tool_calls"] = list(map(call_record, calls))
    return message
