"""What crosses the socket: a line of JSON for each message, with the `id` of the call that it belongs to.

A client sends `call` and `arguments`. The service answers with any `event`s, and then a `result` or an `error`.
That much, and the calls `hello`, `status` and `delete`, must stay as they are: other versions use them.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from minicpm_edge import errors, events
from minicpm_edge.errors import Error, InputError, ModelError
from minicpm_edge.events import Reply, Stats, TokenLogprob, ToolCall
from minicpm_edge.text.declarations import tool_schemas
from minicpm_edge.text.messages import entries_of
from minicpm_edge.text.prompts import Prompt

Message = dict[str, Any]


def line(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def from_request(prompt: Prompt, options: Mapping[str, Any]) -> Message:
    """The entries are known to be readable, and what is not JSON in them is shown to the model as text anyway."""
    entries = json.dumps([entry.given for entry in prompt.entries], default=str, skipkeys=True)
    tools = {"tools": list(tool_schemas(options["tools"]).values())} if "tools" in options else {}
    try:
        json.dumps(options.get("schema"))
    except (TypeError, ValueError) as cause:
        raise InputError(f"The schema or grammar is not valid ({type(cause).__name__}: {cause}). Correct it.") from None
    return {"prompt": prompt._asdict() | {"entries": entries}, "options": {**options, **tools}}


def to_prompt(sent: Message) -> Prompt:
    return Prompt(**sent)._replace(entries=entries_of(json.loads(sent["entries"])))


def from_event(event: Any) -> list[Any]:
    return [type(event).__name__, asdict(event)]


def to_event(sent: list[Any]) -> Any:
    kind, fields = sent
    return _to_logprob(fields) if kind == "TokenLogprob" else getattr(events, kind)(**fields)


def _to_logprob(fields: Message) -> TokenLogprob:
    return replace(TokenLogprob(**fields), top=list(map(_to_logprob, fields["top"])))


def to_reply(fields: Message) -> Reply:
    nested: Message = {
        "stats": Stats(**fields["stats"]),
        "tool_calls": [ToolCall(**call) for call in fields["tool_calls"]],
        "logprobs": fields["logprobs"] and list(map(_to_logprob, fields["logprobs"])),
    }
    return Reply(**fields | nested)


def from_error(error: BaseException) -> list[str]:
    if not isinstance(error, Error):
        return ["Error", f"The service failed ({error!r}). Please report it."]
    return ["ModelError" if isinstance(error, ModelError) else type(error).__name__, str(error)]


def to_error(sent: list[str]) -> Error:
    kind: type[Error] = getattr(errors, sent[0], Error)
    return kind(sent[1])
