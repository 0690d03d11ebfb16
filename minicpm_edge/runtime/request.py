"""A prompt and its options, checked and turned into token ids before any work is done."""

import json
import reprlib
import secrets
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from minicpm_edge.checkpoint.configs import generation_defaults
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.errors import ContextError, InputError, ModelError
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.options import ASKING, Sampling, Settled, check_options, is_whole
from minicpm_edge.text.messages import Message, for_template
from minicpm_edge.text.schemas import Schema, tool_schemas
from minicpm_edge.text.template import Template
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.window import leave_out_old_turns
from minicpm_edge.text.writer import ReplyRules

# The vendor's advice for this model, whose low-bit builds loop while thinking.
THINKING_PENALTY = 1.05
# Text longer than this many characters for each token of context is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32
_TOKENS_PER_MESSAGE = 8


@dataclass(frozen=True)
class Question:
    """A checked copy of what a caller asked: messages, or else token ids."""

    messages: list[Message]
    ids: list[int]
    options: dict[str, Any]
    tools: dict[str, Schema]
    asked_at: float = field(default_factory=perf_counter)


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    seed: int
    options: Settled
    rules: ReplyRules
    owner: Hashable = None
    notices: tuple[str, ...] = ()
    asked_at: float
    prepare_seconds: float


class Prompter:
    def __init__(self, target: Checkpoint[TargetConfig], name: str, max_context: int) -> None:
        self._name, self._max_context, self._vocab_size = name, max_context, target.config.vocab_size
        self.tokenizer = Tokenizer(target.folder / "tokenizer.json")
        if self.tokenizer.size > self._vocab_size:
            raise ModelError(
                f"The tokenizer in {target.folder} has {self.tokenizer.size:,} tokens, but the model has "
                f"{self._vocab_size:,}. Use the tokenizer that came with the model."
            )
        self.template = Template(target.folder, self.tokenizer)
        self.sampling, end_ids = generation_defaults(target.file)
        self.end_ids = frozenset(end_ids | self.template.end_ids)

    def check_options(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Schema]]:
        options = check_options(given)
        if options.get("think") and not self.template.can_think:
            raise InputError(f"{self._name} cannot think: its chat template has no such mode. Leave out think.")
        if options.get("tools") and not self.template.can_call_tools:
            raise InputError(f"{self._name} cannot call tools: its chat template has no format. Leave out tools.")
        return options, tool_schemas(options.get("tools") or ())

    def check(self, prompt: object, given: Mapping[str, Any]) -> Question:
        """Quick enough for a UI thread: nothing is tokenized here."""
        options, tools = self.check_options(given)
        items: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(items, list | tuple) or not items:
            raise InputError(f"The prompt is {reprlib.repr(prompt)}. Give a string, messages or token ids.")
        if not is_whole(items[0]):
            return Question(for_template(items), [], options, tools)
        for item in items:
            if not is_whole(item) or not 0 <= int(item) < self._vocab_size:
                raise InputError(f"The prompt holds {reprlib.repr(item)}. Token ids are 0 to {self._vocab_size - 1}.")
        return Question([], [int(item) for item in items], options, tools)

    def encode(self, question: Question, messages: list[Message] | None = None) -> list[int]:
        think, tools = bool(question.options.get("think")), list(question.tools.values())
        return question.ids or self.template.encode(messages or question.messages, tools, think)

    def prepare(self, question: Question, owner: Hashable = None) -> Request:
        """A question with an owner is a chat's, whose old turns may be left out."""
        options, began = question.options, perf_counter()
        prompt, notices = self._fit(question, may_trim=owner is not None)
        if not prompt:
            raise InputError(f"The prompt is empty, and {self._name} has no template to open it. Give some text.")
        sampling = vars(self.sampling) | ({"repetition_penalty": THINKING_PENALTY} if options.get("think") else {})
        room, seed = self._max_context - len(prompt), options.get("seed")
        return Request(
            prompt=prompt,
            sampling=Sampling(**sampling | options),
            seed=secrets.randbits(32) if seed is None else seed,
            options=Settled(ASKING, options),
            asked_at=question.asked_at,
            rules=ReplyRules(
                max_tokens=min(options.get("max_tokens") or room, room),
                end_ids=self.end_ids,
                stop=options.get("stop") or (),
                think=bool(options.get("think")),
                think_budget=options.get("think_budget"),
                tools=question.tools,
            ),
            owner=owner,
            notices=notices,
            prepare_seconds=perf_counter() - began,
        )

    def _fit(self, question: Question, may_trim: bool) -> tuple[list[int], tuple[str, ...]]:
        limit = self._max_context
        characters = sum(len(message["content"]) for message in question.messages[-1 if may_trim else 0 :])
        if characters > limit * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{characters:,} characters")
        prompt, left_out = self.encode(question), 0
        room = limit - min(question.options.get("max_tokens") or limit, max(limit // 4, 1))
        if may_trim and len(prompt) > room:
            prompt, left_out = leave_out_old_turns(
                question.messages, room, lambda kept: self.encode(question, kept), self._size
            )
        if len(prompt) >= limit:
            raise self._too_long(f"{len(prompt):,} tokens")
        turns = "turn is" if left_out == 1 else f"{left_out} turns are"
        notice = f"The chat has outgrown its {limit:,} tokens of context, so its oldest {turns} left out."
        return prompt, (notice,) if left_out else ()

    def _size(self, message: Message) -> int:
        text = message["content"] + message.get("reasoning_content", "") + json.dumps(message.get("tool_calls", ""))
        return len(self.tokenizer.encode(text)) + _TOKENS_PER_MESSAGE

    def _too_long(self, size: str) -> ContextError:
        return ContextError(
            f"The prompt has {size}, and the context holds {self._max_context:,} tokens, the reply included. "
            "Shorten it, or raise max_context (--max-context)."
        )
