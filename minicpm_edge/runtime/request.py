"""What a caller asked: first as it was checked, and then as the MLX thread needs it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from minicpm_edge.decoding.sampling.guide import Guide
from minicpm_edge.events import Reply
from minicpm_edge.options import ResolvedOptions, Sampling
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prefix_steps import PrefixSteps
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.prompt.inputs import Size
from minicpm_edge.text.prompt.instruction import Instruction
from minicpm_edge.text.prompt.messages import Message
from minicpm_edge.text.prompt.window import Window
from minicpm_edge.text.reply.writer import ReplyRules

if TYPE_CHECKING:
    from minicpm_edge.text.grammars.reply import ReplyGrammar


@dataclass(frozen=True, kw_only=True)
class CheckedRequest:
    """Messages, or else raw text, or else token ids."""

    messages: list[Message] = field(default_factory=list)
    text: str | None = None
    ids: list[int] = field(default_factory=list)
    too_long: Size | None = None  # in place of those, if it was too large to be read
    window: Window | None = None  # of a chat, whose old turns may be left out
    prefix: str
    options: ResolvedOptions
    sampling: Sampling  # for the answer
    reasoning_sampling: Sampling
    tools: dict[str, Schema]  # the tools that the prompt shows
    callable_tools: dict[str, Schema]
    grammar: "ReplyGrammar | None"
    instruction: Instruction | None  # shows the model what constrains its answer
    compiled: "Future[Any] | None" = None  # the grammar's matcher, which each request copies
    owner: Owner | None = None  # the chat that asks
    partition: str = ""  # different partitions share no cached context, and no earlier reply
    # the connection to the service. With the option `client`, it decides whose share of the slots this takes
    connection: str = ""
    cache_folder: CacheFolder | None = None
    notices: tuple[str, ...] = ()
    writes: bool = True
    asked_at: float = field(default_factory=perf_counter)


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    request: CheckedRequest
    prompt: list[int]
    window: Window  # where a chat was cut to make this prompt
    seed: int
    rules: ReplyRules
    guide: Guide | None
    steps: PrefixSteps | None  # None reuses a cached prefix up to the first token that differs
    notices: tuple[str, ...]
    note_reply_ids: Callable[[Reply], None]
    prepare_seconds: float
