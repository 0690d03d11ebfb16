"""What every dialect does, and what several have in common."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from minicpm_edge import Event, Reply, TokenLogprob
from minicpm_edge.options import REQUEST
from minicpm_edge.server.fields import Body, checked, read_fields
from minicpm_edge.server.refusal import RefusalError
from minicpm_edge.server.state import ServerState
from minicpm_edge.system_prompt import default_system, prepend_system

T = TypeVar("T")
MAX_CHOICES = 32
# Claude Code's billing line differs between conversations. If it stayed in the prompt, no prefix could be reused.
_BILLING = "x-anthropic-billing-header:"


class EngineRequest(NamedTuple):
    prompt: Any
    options: dict[str, Any]


def field(holder: Body, name: str, kind: type[T], default: T) -> T:
    """Reads and checks a field of an object inside a request, such as a tool."""
    return default if holder.get(name) is None else cast(T, checked(name, kind, holder[name]))


def objects(holder: Body, name: str) -> list[Body]:
    return field(holder, name, list[Body], [])


def answer_logprobs(reply: Reply) -> list[TokenLogprob]:
    """Without the reasoning and the newlines that follow it, and without the token that ends the turn."""
    ended = reply.finish_reason in ("stop", "tool_calls") and not reply.stop_string
    entries = (reply.logprobs or [])[reply.stats.reasoning_tokens : -1 if ended else None]
    return list(dropwhile(lambda entry: reply.stats.reasoning_tokens and not entry.text.strip("\n"), entries))


def odds(entry: TokenLogprob) -> Body:
    """A token's log probabilities, in the form of OpenAI's chat API and of Ollama."""

    def own(entry: TokenLogprob) -> Body:
        return {"token": entry.text, "logprob": max(entry.logprob, -9999.0), "bytes": entry.bytes}

    return own(entry) | {"top_logprobs": list(map(own, entry.top))}


def frame(data: Body | str, event: str | None = None) -> str:
    return (f"event: {event}\n" if event else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def timings(replies: list[Reply]) -> Body:
    """The first reply's speed and draft acceptance, under llama-server's names."""
    stats = replies[0].stats
    read = stats.prompt_tokens - stats.cached_tokens
    figures = {
        "cache_n": stats.cached_tokens,
        "prompt_n": read,
        "prompt_ms": 1000 * stats.prefill_seconds,
        "prompt_per_second": read / stats.prefill_seconds if stats.prefill_seconds else 0.0,
        "predicted_n": stats.completion_tokens,
        "predicted_ms": 1000 * stats.decode_seconds,
        "predicted_per_second": stats.tokens_per_second,
        "draft_n": stats.drafted_tokens,
        "draft_n_accepted": stats.accepted_tokens,
    }
    return {"timings": figures}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Dialect(ABC):
    """Translates one request. The frames of a stream are always made, but without streaming only `whole` is sent."""

    path: ClassVar[str]
    lacking: ClassVar[frozenset[str]]  # the features that fields can ask for, but this route lacks
    media_type, only_our_model = "text/event-stream", False
    keep_alive_seconds: float | None = None

    def __init__(self, body: Body, state: ServerState, client: str = "") -> None:
        self.body, self.state, self.created, self._client = body, state, int(time.time()), client
        self.asked, self.unknown = read_fields(body, self.lacking, self.path)
        self.model: str = self.asked.get("model", "")[:200] or state.name
        state.check_model(self.model, self.only_our_model)
        self.streamed: bool = self.asked.get("stream", False)
        self.one_call: bool = self.asked.get("one_call", False)
        self.asks = self.translate()

    def required(self, name: str) -> Any:
        if self.asked.get(name) in (None, []):
            raise RefusalError(f"{name} is missing or empty. {self.path} needs it.", param=name)
        return self.asked[name]

    def options(self, **own: Any) -> Body:
        """The server's defaults, then the request's fields, then the dialect's own reading of some."""
        asked = {name: value for name, value in self.asked.items() if name in REQUEST}
        return self.state.options({"deltas": self.streamed, "client": self._client} | asked | own)

    def with_system(self, messages: list[Body]) -> list[Body]:
        given = self.asked.get("system", [])
        texts = [given] if isinstance(given, str) else [field(block, "text", str, "") for block in given]
        kept = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
        return default_system(prepend_system(messages, kept if any(kept) else None), self.state.system)

    def several(self, prompts: list[Any], options: Body) -> list[EngineRequest]:
        """`n` requests for each prompt. With a seed, they differ from each other but are the same each time."""
        count, seed = self.asked.get("n", 1), options.get("seed")
        if not 1 <= count * len(prompts) <= MAX_CHOICES:
            raise RefusalError(f"n, times the number of prompts, must be from 1 to {MAX_CHOICES}.", param="n")
        seeds = [None if seed is None else (seed + n) % 2**64 for n in range(count)]
        return [EngineRequest(prompt, options | {"seed": own}) for prompt in prompts for own in seeds]

    @abstractmethod
    def translate(self) -> list[EngineRequest]: ...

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
