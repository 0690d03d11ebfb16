"""A prompt and its options: checked on the caller's thread, and then turned into token ids on the text thread."""

import math
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Self

from minicpm_edge.checkpoint.configs import generation_defaults
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.decoding.sampling.guide import Guide
from minicpm_edge.errors import ContextError, InputError, ModelError, how_to_get_context
from minicpm_edge.events import Reply
from minicpm_edge.limits import MAX_CHARACTERS_PER_TOKEN, MAX_OPTION_CHARACTERS
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.options import REQUEST, ResolvedOptions, Sampling, advised_sampling
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prefix_steps import PrefixSteps
from minicpm_edge.runtime.request import PreparedRequest, Request
from minicpm_edge.text.call_order import arrange, for_template
from minicpm_edge.text.calls import OPEN
from minicpm_edge.text.constraints import Grammars, choose_tools
from minicpm_edge.text.declarations import as_shown, tool_schemas
from minicpm_edge.text.folder import TextFiles
from minicpm_edge.text.messages import Entry, Message, from_reply
from minicpm_edge.text.prompts import Prompt, check_ids
from minicpm_edge.text.showing import instruction_for
from minicpm_edge.text.template import Template
from minicpm_edge.text.tokenization_cache import TokenizationCache
from minicpm_edge.text.vocabulary import Vocabulary
from minicpm_edge.text.window import Fitted, PromptLimits, RecentWindows, weight
from minicpm_edge.text.writer import ReplyRules

_MAX_NOTICES, _MAX_NAMED = 8, 20


def _besides_messages(request: Request) -> int:
    """The characters of all else that goes into the prompt."""
    return len(request.text or "") + len(request.prefix) + (len(repr(request.tools)) if request.tools else 0)


def _told_of(turns: int, files: Sequence[str], context: int) -> tuple[str, ...]:
    """The notices of what a chat leaves out."""
    opening = f"The chat has outgrown its {context:,} tokens of context, so"
    oldest = "turn" if turns == 1 else f"{turns} turns"
    names = ", ".join(f'"{name[:200]}"' for name in files[:_MAX_NAMED])
    names += f" and {len(files) - _MAX_NAMED:,} more" if files[_MAX_NAMED:] else ""
    return (
        *([f"{opening} the talk of its oldest {oldest} is left out."] if turns else []),
        *([f"{opening} these files are left out: {names}."] if files else []),
    )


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
        self.grammars, self._windows = Grammars(self.vocabulary, self.tokenizer.added), RecentWindows()

    def apart(self) -> Self:
        """One that remembers no text of this one's."""
        other = copy(self)
        other._start_caches()
        return other

    def check(self, prompt: Prompt, options: Mapping[str, Any], owner: Owner | None = None) -> Request:
        """Quick enough for a UI thread: nothing is tokenized here. The options have been checked one by one."""
        if prompt.entries:
            return self._check_history(prompt.entries, options, owner)
        return replace(self._question(options), text=prompt.text, ids=list(prompt.ids), too_long=prompt.too_long)

    def _check_history(self, entries: Sequence[Entry], options: Mapping[str, Any], owner: Owner | None) -> Request:
        if options.get("raw"):
            raise InputError("raw continues a string, and these are messages. Leave it out, or use prefix.")
        if self._lacks_its_template:
            raise ModelError(
                f"The cached copy of {self._name} has no chat template, so it cannot answer. "
                "Run `minicpm-edge pull` with a network to complete it."
            )
        # What cannot be read is refused when it is new, and from then on must not fail every turn.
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
        return replace(request, messages=messages, owner=owner, notices=(*notices, *request.notices))

    def _question(self, given: Mapping[str, Any]) -> Request:
        options = ResolvedOptions(REQUEST, given)
        if options.think and not self.template.can_think:
            raise InputError(f"{self._name} cannot think: its chat template has no such mode. Leave out think.")
        if options.tools and not self.template.can_call_tools:
            raise InputError(f"{self._name} cannot call tools: its chat template has no format. Leave out tools.")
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
        # Tools that are far past the context are refused for that, and need no grammar.
        grammar = self.grammars.of(options, callable_tools, choice) if fits else None
        if grammar and options.stop and (grammar.constrained_answer or choice != "auto"):
            options.stop, notices = (
                (),
                ["stop does not apply to a constrained reply, which would no longer fit if it were cut."],
            )
        shows = options.show_schema and self.template.exists and grammar and grammar.constrained_answer
        return Request(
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

    def encode(self, request: Request, messages: list[Message] | None = None) -> list[int]:
        """Without the prefix."""
        if request.text is not None:
            # It is the caller's own template, which may have written the BOS itself.
            opening, ids = self.tokenizer.opening(), self.tokenizer.encode_rendered(request.text)
            return ids if ids[: len(opening)] == opening else opening + ids
        tools, messages = list(request.tools.values()), messages or request.messages
        if request.instruction:
            messages = request.instruction.added_to(messages)
        return request.ids or self.tokenization_cache.encode(messages, tools, request.options.think)

    def count(self, prompt: Prompt, options: Mapping[str, Any]) -> int:
        """A prompt may be counted that does not fit, up to a size that tokenizing can bear."""
        request = self.check(prompt, options)
        characters = _besides_messages(request) + sum(map(weight, request.messages))
        if request.too_long or characters > max(
            MAX_OPTION_CHARACTERS + 1000, self._max_context * MAX_CHARACTERS_PER_TOKEN
        ):
            raise self.too_long(request.too_long or f"about {characters:,} characters")
        if self._instruction_tokens(request) > self._max_context // 4:
            request = replace(request, instruction=None)
        return len(self.encode(request)) + (0 if request.options.think else len(self.tokenizer.encode(request.prefix)))

    def prepare(self, request: Request) -> PreparedRequest:
        options, grammar, began = request.options, request.grammar, perf_counter()
        prompt, notices = self._fit_with_instruction(request)
        prompt, to_spell, guide = self._steer(request, prompt)
        if not prompt:
            raise InputError(f"The prompt is empty, and {self._name} has no template to open it. Give some text.")
        if (tokens_left := self._max_context - len(prompt)) < 1:
            raise self.too_long(f"{len(prompt):,} tokens", len(prompt))
        return PreparedRequest(
            request=request,
            prompt=prompt,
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
                given=self.tokenizer.decode(to_spell),
            ),
            guide=guide,
            steps=None if options.client is None else self._steps(request, prompt),
            notices=request.notices + notices,
            note_spelling=partial(self._note_spelling, request),
            prepare_seconds=perf_counter() - began,
        )

    def _steps(self, request: Request, prompt: list[int]) -> PrefixSteps:
        goes_on = any(message["role"] == "assistant" for message in request.messages)
        return PrefixSteps.of(prompt, self.end_ids, self.template.reply_openings, goes_on)

    def _steer(self, request: Request, prompt: list[int]) -> tuple[list[int], list[int], Guide | None]:
        """The prompt with its prefix, the tokens that are taken back to be chosen again, and what constrains it."""
        matcher = request.compiled.result().deep_copy() if request.compiled else None
        given = self.tokenizer.encode(request.prefix) if request.prefix else []
        if matcher and matcher.validate_tokens(given) < len(given):
            raise InputError(
                f"No reply that fits the grammar starts with the prefix {reprlib.repr(request.prefix)}. Change one."
            )
        if request.text is not None and not matcher:
            whole = self.encode(replace(request, text=request.text + request.prefix))
            # Only what follows the last marker can be a word that was cut.
            start = 1 + max((at for at, token in enumerate(whole) if token in self.tokenizer.control_ids), default=0)
            prompt, given = whole[:start], whole[start:]
        # After reasoning, the whole prefix has yet to be written.
        kept = 0 if request.options.think or not given else len(given) - self.vocabulary.cut_token(given)
        if matcher:
            matcher.consume_tokens(given[:kept])
        to_spell = given[kept:]
        return (
            prompt + given[:kept],
            to_spell,
            Guide(self.vocabulary, matcher, to_spell) if matcher or to_spell else None,
        )

    def _note_spelling(self, request: Request, reply: Reply) -> None:
        if request.messages and not request.prefix and reply.tokens:
            (message,) = for_template([from_reply(reply, reply.tool_calls)])
            ids = reply.tokens[: -1 if reply.tokens[-1] in self.end_ids else None]
            self.tokenization_cache.note_reply(request.messages[-1], message, request.options.think, ids)

    def _instruction_tokens(self, request: Request) -> int:
        return len(self.tokenizer.encode(request.instruction.text)) if request.instruction and request.messages else 0

    def _fit_with_instruction(self, request: Request) -> tuple[list[int], tuple[str, ...]]:
        """It may take a quarter of the context, and must leave as much room for the reply as it takes."""
        if not (tokens := self._instruction_tokens(request)):
            return self._fit(request)
        with suppress(ContextError):
            if tokens <= self._max_context // 4:
                prompt, notices = self._fit(request)
                if self._max_context - len(prompt) >= min(tokens, request.options.max_tokens or tokens):
                    return prompt, notices
        prompt, notices = self._fit(replace(request, instruction=None))
        what = "choices" if request.options.choices else "schema"
        return prompt, (
            *notices,
            f"The context has no room for the {tokens:,} tokens of the {what}, so the model is constrained by what it "
            "cannot see. Raise max_context, or say in the prompt what the answer means.",
        )

    def _fit(self, request: Request) -> tuple[list[int], tuple[str, ...]]:
        limit, sizes = self._max_context, [request.too_long]
        besides = _besides_messages(request)

        def encode_unless_huge(messages: list[Message]) -> list[int]:
            characters = besides + sum(map(weight, messages))
            sizes.append(f"about {characters:,} characters" if characters > limit * MAX_CHARACTERS_PER_TOKEN else None)
            return [] if sizes[-1] else self.encode(request, messages)

        messages, options, owner = request.messages, request.options, request.owner
        window = replace(owner.window if owner else self._windows.find(messages if options.truncate else []))
        if request.too_long or not (messages and (owner or options.truncate)):
            fitted = Fitted([] if request.too_long else encode_unless_huge(messages))
        else:
            limits = PromptLimits.of(limit, options.max_tokens, options.think)
            fitted = window.fit(messages, limits, encode_unless_huge, lambda text: len(self.tokenizer.encode(text)))
        if len(prompt := fitted.prompt) >= limit or (not prompt and any(sizes)):
            raise self.too_long(
                f"{len(prompt):,} tokens" if prompt else str(next(filter(None, reversed(sizes)))), len(prompt)
            )
        if not owner:
            self._windows.add(messages, window)
        elif request.writes:
            owner.window = window
        return prompt, _told_of(window.left_out, fitted.files_left_out, limit)

    def too_long(self, size: str, tokens: int = 0) -> ContextError:
        return ContextError(
            f"The prompt has {size}, and the context holds {self._max_context:,} tokens, the reply included. "
            f"Shorten it. {how_to_get_context(max(tokens, self._max_context), self._longest_context)}"
        )
