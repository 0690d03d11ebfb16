"""A call's arguments as JSON, piece by piece, while the model is still writing them as XML."""

import json
import re
from collections.abc import Mapping, Set
from dataclasses import replace

from minicpm_edge.events import ToolCall, ToolCallDelta
from minicpm_edge.text.prompt.declarations import Schema, parameters_of
from minicpm_edge.text.reply.arguments import kinds_of, schema_of
from minicpm_edge.text.reply.calls import CLOSE, END_PARAM, Parsed, parse_call
from minicpm_edge.text.reply.splitter import new_call

# What may yet become a tag, an entity or the end of a CDATA section.
_UNSETTLED = re.compile(r"(?:\s|\]\]>|\](?!\]>))*(?:<[^<>]{0,40}|&#?\w{0,8})?\Z")
_HERE = "\0"


def _as_json(arguments: object) -> str:
    return json.dumps(arguments, ensure_ascii=False)


class CallDeltas:
    def __init__(self, tools: Mapping[str, Schema], constrained: Set[str]) -> None:
        self._tools, self._constrained = tools, constrained
        self.abandon()

    def abandon(self) -> None:
        """What looked like a call has become text."""
        self._id, self._sent, self._parsed_length = "", "", 0

    def grew(self, text: str) -> list[ToolCallDelta]:
        """`text` is all of a call that is still open."""
        if len(text) < 1.01 * self._parsed_length:  # Parsing a long call for each token would take quadratic time.
            return []
        self._parsed_length = len(text)
        name, settled = self._settled(text)
        if len(settled) <= len(self._sent) or not settled.startswith(self._sent):
            return []
        self._id, new, self._sent = self._id or new_call(name, {}).id, settled[len(self._sent) :], settled
        return [ToolCallDelta(self._id, name, new)]

    def ended(self, call: ToolCall) -> list[ToolCallDelta | ToolCall]:
        """The rest of its JSON, and then the call, under the id that its pieces had."""
        whole = _as_json(call.arguments)
        if self._id and whole.startswith(self._sent):
            call, whole = replace(call, id=self._id), whole[len(self._sent) :]
        self.abandon()
        return [ToolCallDelta(call.id, call.name, whole), call]

    def _settled(self, text: str) -> tuple[str, str]:
        """The tool's name, and the part of its JSON that no further text can change.

        It finds that by closing the call and parsing it.
        """
        unsettled = _UNSETTLED.search(text, max(0, len(text) - 200))
        assert unsettled
        for end in ("", "]]>"):
            closed = f"{text[: unsettled.start()]}{_HERE}{end}{END_PARAM}{CLOSE}"
            if isinstance(call := parse_call(closed, self._tools, self._constrained), Parsed):
                break
        if not (isinstance(call, Parsed) and call.name in self._tools and call.arguments):
            return "", ""
        *before, (key, value) = call.arguments.items()
        if not (isinstance(value, str) and value.endswith(_HERE)):
            # The last value may still be open, because a Python literal can end in a comment.
            return call.name, _as_json(dict(before))[:-1]
        parameters, value = parameters_of(self._tools[call.name]), value[:-1]
        is_text = kinds_of(parameters, schema_of(parameters, key)) - {"null"} == {"string"}
        # A value that starts like this may turn out to be null, a quoted string, or just whitespace.
        is_open = (
            "null".startswith(value) or "None".startswith(value) or value[0] == '"' or (value[0].isspace() and not end)
        )
        if is_text and not is_open:
            return call.name, _as_json(dict(before) | {key: value})[:-2]
        return call.name, _as_json(dict(before))[:-1]
