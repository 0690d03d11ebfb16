"""What crosses the socket: a line of JSON for each message, with the `id` of the call that it belongs to.

A client sends `call` and `arguments`. The service answers with any `event`s, and then a `result` or an `error`.
That much, and the calls `hello`, `status` and `delete`, must stay as they are: other versions use them.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from minicpm_edge import errors, events
from minicpm_edge.errors import ContextError, Error, InputError, ModelError
from minicpm_edge.events import Reply, Stats, TokenLogprob, ToolCall
from minicpm_edge.text.prompt.declarations import tool_schemas
from minicpm_edge.text.prompt.inputs import Prompt, Size
from minicpm_edge.text.prompt.messages import entries_of
from minicpm_edge.text.prompt.window import Window

WireMessage = dict[str, Any]


def line(message: WireMessage) -> bytes:
    return json.dumps(message).encode() + b"\n"


def from_request(prompt: Prompt, options: Mapping[str, Any]) -> WireMessage:
    """The messages have been checked already.

    Any value in them that is not JSON would reach the model as text anyway.
    """
    entries = json.dumps([entry.given for entry in prompt.entries], default=str, skipkeys=True)
    tools = {"tools": list(tool_schemas(options["tools"]).values())} if "tools" in options else {}
    try:
        json.dumps(options.get("schema"))
    except (TypeError, ValueError) as cause:
        raise InputError(f"The schema or grammar is not valid ({type(cause).__name__}: {cause}). Correct it.") from None
    return {"prompt": prompt._asdict() | {"entries": entries}, "options": {**options, **tools}}


def to_prompt(sent: WireMessage) -> Prompt:
    return Prompt(**sent)._replace(
        entries=entries_of(json.loads(sent["entries"])),
        too_long=sent["too_long"] and Size(*sent["too_long"]),
        window=sent["window"] and Window(*sent["window"]),
    )


def from_event(event: Any) -> list[Any]:
    return [type(event).__name__, asdict(event)]


def to_event(sent: list[Any]) -> Any:
    kind, fields = sent
    return _to_logprob(fields) if kind == "TokenLogprob" else getattr(events, kind)(**fields)


def _to_logprob(fields: WireMessage) -> TokenLogprob:
    return replace(TokenLogprob(**fields), top=list(map(_to_logprob, fields["top"])))


def to_reply(fields: WireMessage) -> Reply:
    nested: WireMessage = {
        "stats": Stats(**fields["stats"]),
        "tool_calls": [ToolCall(**call) for call in fields["tool_calls"]],
        "logprobs": fields["logprobs"] and list(map(_to_logprob, fields["logprobs"])),
    }
    return Reply(**fields | nested)


def from_error(error: BaseException) -> list[Any]:
    if not isinstance(error, Error):
        return ["Error", f"The service failed ({error!r}). Please report it."]
    if isinstance(error, ContextError):
        return ["ContextError", str(error), {"prompt_tokens": error.prompt_tokens, "max_context": error.max_context}]
    return ["ModelError" if isinstance(error, ModelError) else type(error).__name__, str(error)]


def to_error(sent: list[Any]) -> Error:
    kind: type[Error] = getattr(errors, sent[0], Error)
    return ContextError(sent[1], **sent[2]) if kind is ContextError else kind(sent[1])
