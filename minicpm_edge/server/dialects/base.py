"""What every dialect does, and the fields that several have in common."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

from minicpm_edge import Event, Reply, TokenLogprob
from minicpm_edge.options import SAMPLING
from minicpm_edge.server.refusal import RefusalError
from minicpm_edge.server.service import Service

T = TypeVar("T")
Body = dict[str, Any]
_WORDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}
# They go by the API's own names, and it checks them.
_AS_THEY_ARE = (*SAMPLING, "seed", "regex", "think_budget", "schedule", "acceptance")
# SGLang's and others', which would change the text.
_NOT_HONOURED = ("min_tokens", "ignore_eos", "stop_token_ids", "stop_regex", "lora_path", "no_stop_trim")
MAX_CHOICES = 32
_MAX_EBNF = 200_000


class Ask(NamedTuple):
    prompt: Any
    options: dict[str, Any]


def field(body: Body, name: str, kind: type[T], default: T) -> T:
    value = body.get(name)
    if value is not None and type(value) is not kind:
        raise RefusalError(f"{name} must be {_WORDS[kind]}.", param=name)
    return default if value is None else value


def objects(body: Body, name: str, required: bool = False) -> list[Body]:
    items: list[Any] = field(body, name, list, [])
    if (required and not items) or not all(isinstance(item, dict) for item in items):
        raise RefusalError(f"{name} must be a list of objects{', and not an empty one' * required}.", param=name)
    return items


def refuse_fields(body: Body, *names: str) -> None:
    for name in names:
        if body.get(name):
            raise RefusalError(f"{name} cannot be honoured by this server. Leave it out.", param=name)


def common_options(body: Body) -> Body:
    refuse_fields(body, *_NOT_HONOURED)
    options = {name: body.get(name) for name in _AS_THEY_ARE}
    if options["top_k"] == -1:
        options["top_k"] = 0
    if type(options["seed"]) is int and -(2**63) <= options["seed"] < 0:
        options["seed"] %= 2**64
    stop = body.get("stop")
    options["stop"] = [item for item in stop if item != ""] if isinstance(stop, list) else None if stop == "" else stop
    if ebnf := field(body, "ebnf", str, ""):
        if len(ebnf) > _MAX_EBNF:
            raise RefusalError(
                f"ebnf has {len(ebnf):,} characters, and the limit is {_MAX_EBNF:,}. Simplify it.", param="ebnf"
            )
        from llguidance.gbnf_to_lark import gbnf_to_lark

        try:
            options["grammar"] = gbnf_to_lark(ebnf)
        except Exception as cause:  # The converter raises nothing narrower.
            raise RefusalError(f"ebnf is not a GBNF grammar ({str(cause)[:200]}). Correct it.", param="ebnf") from None
    return options


def wants_thinking(body: Body) -> bool | None:
    """None unless the request clearly says on or off."""
    for_template, nested = (field(body, name, dict, Body()) for name in ("chat_template_kwargs", "reasoning"))
    if for_template.get("enable_thinking") is not None:
        return field(for_template, "enable_thinking", bool, False)
    effort = field(body, "reasoning_effort", str, "") or field(nested, "effort", str, "")
    return effort != "none" if effort else None


def schema_of(form: Body, param: str) -> Any:
    """From OpenAI's or Anthropic's way of asking for JSON."""
    kind = form.get("type", "text")
    if kind == "json_schema":
        schema = field(form, "json_schema", dict, form).get("schema")
        if isinstance(schema, dict | bool):
            return schema
    elif kind in ("text", "json_object"):
        return {"type": "object"} if kind == "json_object" else None
    raise RefusalError(f"{param} must have the type text, json_object, or json_schema with a schema.", param=param)


def several(body: Body, prompts: list[Any], options: Body) -> list[Ask]:
    """`n` for each prompt. With a seed they differ from one another, and repeat from request to request."""
    count, seed = field(body, "n", int, 1), options.get("seed")
    if not 1 <= count * len(prompts) <= MAX_CHOICES:
        raise RefusalError(f"n, times the number of prompts, must be from 1 to {MAX_CHOICES}.", param="n")
    seeds = [(seed + n) % 2**64 if n and type(seed) is int else seed for n in range(count)]
    return [Ask(prompt, options | {"seed": own}) for prompt in prompts for own in seeds]


def answer_logprobs(reply: Reply) -> list[TokenLogprob]:
    """Without the reasoning, and without the token that ends the turn."""
    entries = reply.logprobs or []
    closed = next((at for at, entry in enumerate(entries) if reply.reasoning and "</think>" in entry.text), -1)
    return entries[closed + 1 : -1 if reply.finish_reason in ("stop", "tool_calls") and not reply.stop_string else None]


def frame(data: Body | str, event: str | None = None) -> str:
    return f"event: {event}\n" * bool(event) + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Dialect(ABC):
    """One request. Its frames are always made, and for a reply that is not streamed only `whole` is sent."""

    path: ClassVar[str]

    def __init__(self, body: Body, service: Service) -> None:
        self.body, self.service, self.created = body, service, int(time.time())
        self.model = field(body, "model", str, "")[:200] or service.name
        self.streamed = field(body, "stream", bool, False)
        self.one_call = not field(body, "parallel_tool_calls", bool, True)
        self.asks = self.translate()

    @abstractmethod
    def translate(self) -> list[Ask]: ...

    @abstractmethod
    def opening(self) -> Iterator[str]: ...

    @abstractmethod
    def keep_alive(self) -> Iterator[str]:
        """Real events, since several clients do not count a comment as a sign of life."""

    @abstractmethod
    def event(self, index: int, event: Event) -> Iterator[str]: ...

    @abstractmethod
    def closing(self, replies: list[Reply]) -> Iterator[str]: ...

    @abstractmethod
    def failure(self, refusal: RefusalError) -> Iterator[str]: ...

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Body: ...
