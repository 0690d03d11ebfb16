"""A prompt and its options: checked on the caller's thread, and then turned into token ids on the text thread."""

import math
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Self

from minicpm_edge.checkpoint.configs import generation_defaults
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.decoding.sampling.guide import Guide
from minicpm_edge.errors import InputError, ModelError
from minicpm_edge.events import Reply
from minicpm_edge.limits import MAX_CHARACTERS_PER_TOKEN
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.options import REQUEST, ResolvedOptions, Sampling, advised_sampling
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prefix_steps import PrefixSteps
from minicpm_edge.runtime.prompt_encoder import PromptEncoder
from minicpm_edge.runtime.request import CheckedRequest, PreparedRequest
from minicpm_edge.text.folder import TextFiles
from minicpm_edge.text.grammars.constraints import Grammars, choose_tools
from minicpm_edge.text.prompt.call_order import arrange, for_template
from minicpm_edge.text.prompt.declarations import as_shown, tool_schemas
from minicpm_edge.text.prompt.inputs import Prompt, Size, check_ids
from minicpm_edge.text.prompt.instruction import instruction_for
from minicpm_edge.text.prompt.messages import HistoryEntry, from_reply
from minicpm_edge.text.prompt.template import Template
from minicpm_edge.text.prompt.tokenization_cache import TokenizationCache
from minicpm_edge.text.reply.calls import OPEN
from minicpm_edge.text.reply.writer import ReplyRules
from minicpm_edge.text.vocabulary import Vocabulary

_MAX_NOTICES = 8


class Prompter:
    def __init__(
        self, target: Checkpoint[TargetConfig], name: str, max_context: int, is_whole_copy: bool = True
    ) -> None:
        self._name, self._max_context, self._vocab_size = name, max_context, target.config.vocab_size
        self._longest_context = target.config.max_position_embeddings
        files = TextFiles(target.folder)
        self.tokenizer = files.tokenizer(self._vocab_size)
        self.template = Template(files, self.tokenizer)
        self._lacks_its_template = not (self.template.exists or is_whole_copy)
        self.sampling, end_ids = generation_defaults(target.file)
        self.end_ids = frozenset(end_ids | self.template.end_ids)
        self.vocabulary = Vocabulary(self.tokenizer, self._vocab_size, self.end_ids)
        self._start_caches()

    def _start_caches(self) -> None:
        self.tokenization_cache = TokenizationCache(self.template, self.tokenizer)
        self.grammars = Grammars(self.vocabulary, self.tokenizer.added)
        self._encoder = PromptEncoder(self.tokenizer, self.tokenization_cache, self._max_context, self._longest_context)

    def isolated(self) -> Self:
        """A copy with empty caches, so that it knows nothing of this one's prompts."""
        other = copy(self)
        other._start_caches()
        return other

    def check(self, prompt: Prompt, options: Mapping[str, Any], owner: Owner | None = None) -> CheckedRequest:
        """Quick enough for a UI thread: nothing is tokenized here. The options have been checked one by one."""
        if prompt.entries:
            return replace(self._check_history(prompt.entries, options), owner=owner, window=prompt.window)
        return replace(self._question(options), text=prompt.text, ids=list(prompt.ids), too_long=prompt.too_long)

    def _check_history(self, entries: Sequence[HistoryEntry], options: Mapping[str, Any]) -> CheckedRequest:
        if options.get("raw"):
            raise InputError("raw continues a string, and these are messages. Leave it out, or use prefix.")
        if self._lacks_its_template:
            raise ModelError(
                f"The cached copy of {self._name} has no chat template, so it cannot answer. "
                "Run `minicpm-edge pull` with a network to complete it."
            )
        # An unreadable part, such as an image, is refused in the newest message only. In older ones it must not fail
        # every later turn.
        spoken = (e for e in reversed(entries) if any(piece.message["role"] != "system" for piece in e.pieces))
        next(spoken, entries[-1]).refuse_unreadable()
        messages, notices = arrange(entries), [notice for entry in entries for notice in entry.notices]
        if len(notices) > _MAX_NOTICES:
            notices[_MAX_NOTICES:] = [f"The history has {len(notices) - _MAX_NOTICES:,} more such parts."]
        if entries[-1].continued:
            options = {**options, "prefix": messages.pop()["content"] + options.get("prefix", "")}
        elif messages and messages[-1]["role"] == "assistant":
            notices.append(
                "The history ends with a reply, so a new one follows it. To continue it, pass its text as prefix."
            )
        if not messages:
            raise InputError("The history holds nothing that the model can answer. Add a user's message.")
        request = self._question(options)
        return replace(request, messages=messages, notices=(*notices, *request.notices))

    def _question(self, given: Mapping[str, Any]) -> CheckedRequest:
        options = ResolvedOptions(REQUEST, given)
        if options.think and not self.template.can_think:
            raise InputError(f"{self._name} cannot think: its chat template has no such mode. Leave out think.")
        if options.tools and not self.template.can_call_tools:
            raise InputError(
                f"{self._name} cannot call tools: its chat template has no format for calls. Leave out tools."
            )
        if options.raw and (options.think or options.tools):
            raise InputError("raw has no template, and think and tools need one. Leave out one or the other.")
        sampling, while_reasoning = (
            Sampling(**vars(self.sampling) | advised_sampling(given, reasoning) | dict(given))
            for reasoning in (False, True)
        )
        check_ids(list(sampling.logit_bias or ()), self._vocab_size, "logit_bias")
        tools = tool_schemas(options.tools)
        callable_tools, choice = choose_tools(tools, options.tool_choice)
        if tools and not callable_tools and OPEN in self.tokenizer.added:
            no_calls = {self.tokenizer.added[OPEN]: -math.inf}
            sampling.logit_bias = while_reasoning.logit_bias = (sampling.logit_bias or {}) | no_calls
        notices, fits = [], len(repr(tools)) <= self._max_context * MAX_CHARACTERS_PER_TOKEN
        # Tools that are far too large for the context will be refused later, so no grammar is built for them.
        grammar = self.grammars.of(options, callable_tools, choice) if fits else None
        if grammar and options.stop and (grammar.constrained_answer or choice != "auto"):
            options.stop, notices = (
                (),
                ["stop does not apply to a constrained reply, which would no longer fit if it were cut."],
            )
        shows = options.show_schema and self.template.exists and grammar and grammar.constrained_answer
        return CheckedRequest(
            prefix=options.prefix,
            options=options,
            sampling=sampling,
            reasoning_sampling=while_reasoning,
            tools={name: as_shown(tool) for name, tool in tools.items()},
            callable_tools=callable_tools,
            grammar=grammar,
            instruction=instruction_for(options) if shows else None,
            notices=(*notices, *(grammar.notices if grammar else ())),
        )

    def count(self, prompt: Prompt, options: Mapping[str, Any]) -> int:
        return self._encoder.count(self.check(prompt, options))

    def prepare(self, request: CheckedRequest) -> PreparedRequest:
        options, grammar, began = request.options, request.grammar, perf_counter()
        prompt, window, notices = self._encoder.fit(request)
        prompt, to_heal, guide = self._steer(request, prompt)
        if not prompt:
            raise InputError(f"The prompt is empty, and {self._name} has no template to open it. Give some text.")
        if (tokens_left := self._max_context - len(prompt)) < 1:
            raise self._encoder.too_long(Size(len(prompt), "tokens"))
        return PreparedRequest(
            request=request,
            prompt=prompt,
            window=window,
            seed=secrets.randbits(32) if options.seed is None else options.seed,
            rules=ReplyRules(
                max_tokens=min(options.max_tokens or tokens_left, tokens_left) if request.writes else 0,
                end_ids=self.end_ids,
                stop=options.stop,
                think=options.think,
                think_budget=options.think_budget,
                tools=request.callable_tools,
                constrained_tools=grammar.constrained_tools if grammar else frozenset(),
                constrained_answer=bool(grammar and grammar.constrained_answer),
                deltas=options.deltas,
                steered=guide is not None,
                given=self.tokenizer.decode(to_heal),
            ),
            guide=guide,
            steps=None if options.client is None else self._steps(request, prompt),
            notices=request.notices + notices,
            note_reply_ids=partial(self._note_reply_ids, request),
            prepare_seconds=perf_counter() - began,
        )

    def _steps(self, request: CheckedRequest, prompt: list[int]) -> PrefixSteps:
        goes_on = any(message["role"] == "assistant" for message in request.messages)
        return PrefixSteps.of(prompt, self.end_ids, self.template.reply_openings, goes_on)

    def _steer(self, request: CheckedRequest, prompt: list[int]) -> tuple[list[int], list[int], Guide | None]:
        """The prompt with the answer's prefix, the tokens that healing takes back from it, and the reply's guide."""
        matcher = request.compiled.result().deep_copy() if request.compiled else None
        given = self.tokenizer.encode(request.prefix) if request.prefix else []
        if matcher and matcher.validate_tokens(given) < len(given):
            raise InputError(
                f"No reply that fits the grammar starts with the prefix {reprlib.repr(request.prefix)}. Change one."
            )
        if request.text is not None and not matcher:
            whole = self._encoder.encode(replace(request, text=request.text + request.prefix))
            # Only the text after the last control token can end in a word that was cut short.
            start = 1 + max((at for at, token in enumerate(whole) if token in self.tokenizer.control_ids), default=0)
            prompt, given = whole[:start], whole[start:]
        # With thinking, the prefix comes after the reasoning, so none of it goes into the prompt.
        kept = 0 if request.options.think or not given else len(given) - self.vocabulary.cut_token(given)
        if matcher:
            matcher.consume_tokens(given[:kept])
        to_heal = given[kept:]
        return (
            prompt + given[:kept],
            to_heal,
            Guide(self.vocabulary, matcher, to_heal) if matcher or to_heal else None,
        )

    def _note_reply_ids(self, request: CheckedRequest, reply: Reply) -> None:
        if request.messages and not request.prefix and reply.tokens:
            (message,) = for_template([from_reply(reply, reply.tool_calls)])
            ids = reply.tokens[: -1 if reply.tokens[-1] in self.end_ids else None]
            self.tokenization_cache.note_reply(request.messages[-1], message, request.options.think, ids)
