"""A checked request as token ids that fit the context."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from minicpm_edge.errors import ContextError, how_to_get_context
from minicpm_edge.limits import MAX_CHARACTERS_PER_TOKEN, MAX_OPTION_CHARACTERS
from minicpm_edge.runtime.request import CheckedRequest
from minicpm_edge.text.prompt.inputs import Size
from minicpm_edge.text.prompt.messages import Message
from minicpm_edge.text.prompt.tokenization_cache import TokenizationCache
from minicpm_edge.text.prompt.window import Fitted, PromptLimits, RecentWindows, Window, characters_in, fit
from minicpm_edge.text.tokenizer import Tokenizer

_MAX_NAMED = 20


class EncodedPrompt(NamedTuple):
    ids: list[int]
    window: Window
    notices: tuple[str, ...]


def _characters(request: CheckedRequest, messages: list[Message]) -> int:
    besides = len(request.text or "") + len(request.prefix) + (len(repr(request.tools)) if request.tools else 0)
    return besides + sum(map(characters_in, messages))


def _left_out_notices(turns: int, files: Sequence[str], context: int) -> tuple[str, ...]:
    opening = f"The chat has outgrown its {context:,} tokens of context, so"
    oldest = "turn is" if turns == 1 else f"{turns} turns are"
    names = ", ".join(f'"{name[:200]}"' for name in files[:_MAX_NAMED])
    names += f" and {len(files) - _MAX_NAMED:,} more" if files[_MAX_NAMED:] else ""
    return (
        *([f"{opening} its oldest {oldest} left out, apart from any attached files."] if turns else []),
        *([f"{opening} these files are left out: {names}."] if files else []),
    )


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, cache: TokenizationCache, max_context: int, longest_context: int) -> None:
        self._tokenizer, self._cache, self._windows = tokenizer, cache, RecentWindows()
        self._max_context, self._longest_context = max_context, longest_context

    def encode(self, request: CheckedRequest, messages: list[Message] | None = None) -> list[int]:
        """The whole prompt, or one with these messages in place of its own. The answer's prefix is not in it."""
        if request.text is not None:
            # Raw text is the caller's own template, which may have written the BOS itself.
            opening, ids = self._tokenizer.opening(), self._tokenizer.encode_rendered(request.text)
            return ids if ids[: len(opening)] == opening else opening + ids
        tools, messages = list(request.tools.values()), messages or request.messages
        if request.instruction:
            messages = request.instruction.added_to(messages)
        return request.ids or self._cache.encode(messages, tools, request.options.think)

    def count(self, request: CheckedRequest) -> int:
        """A prompt that does not fit can still be counted, unless it is too large to tokenize quickly."""
        characters = _characters(request, request.messages)
        most = max(MAX_OPTION_CHARACTERS + 1000, self._max_context * MAX_CHARACTERS_PER_TOKEN)
        if request.too_long or characters > most:
            raise self.too_long(request.too_long or Size(characters, "characters"))
        if self._instruction_tokens(request) > self._max_context // 4:
            request = replace(request, instruction=None)
        return len(self.encode(request)) + (0 if request.options.think else len(self._tokenizer.encode(request.prefix)))

    def fit(self, request: CheckedRequest) -> EncodedPrompt:
        """A schema's description may take a quarter of the context, if it leaves as much for the reply."""
        if not (tokens := self._instruction_tokens(request)):
            return self._fit_messages(request)
        with suppress(ContextError):
            if tokens <= self._max_context // 4:
                prompt = self._fit_messages(request)
                if self._max_context - len(prompt.ids) >= min(tokens, request.options.max_tokens or tokens):
                    return prompt
        prompt = self._fit_messages(replace(request, instruction=None))
        what = "choices" if request.options.choices else "schema"
        notice = (
            f"The context has no space for the {tokens:,} tokens of the {what}, so the model is constrained by what it "
            "cannot see. Raise max_context, or say in the prompt what the answer means."
        )
        return prompt._replace(notices=(*prompt.notices, notice))

    def too_long(self, size: Size) -> ContextError:
        way_out = how_to_get_context(max(size.tokens or 0, self._max_context), self._longest_context)
        return ContextError(
            f"The prompt has {size}, and the context holds {self._max_context:,} tokens, the reply included. "
            f"Shorten it. {way_out}",
            prompt_tokens=size.tokens,
            max_context=self._max_context,
        )

    def _instruction_tokens(self, request: CheckedRequest) -> int:
        return len(self._tokenizer.encode(request.instruction.text)) if request.instruction and request.messages else 0

    def _fit_messages(self, request: CheckedRequest) -> EncodedPrompt:
        if request.too_long:
            raise self.too_long(request.too_long)
        limit, messages, options, huge = self._max_context, request.messages, request.options, list[int]()

        def encode_unless_huge(kept: list[Message]) -> list[int]:
            if (characters := _characters(request, kept)) <= limit * MAX_CHARACTERS_PER_TOKEN:
                return self.encode(request, kept)
            huge.append(characters)
            return []

        if messages and (request.window or options.truncate):
            before = request.window or self._windows.find(messages)
            limits = PromptLimits.of(limit, options.max_tokens, options.think)
            fitted = fit(messages, before, limits, encode_unless_huge, lambda text: len(self._tokenizer.encode(text)))
        else:
            fitted = Fitted(encode_unless_huge(messages))
        if len(fitted.prompt) >= limit:
            raise self.too_long(Size(len(fitted.prompt), "tokens"))
        if huge and not fitted.prompt:
            raise self.too_long(Size(huge[-1], "characters"))
        if not request.window:
            self._windows.add(messages, fitted.window)
        notices = _left_out_notices(fitted.window.left_out, fitted.files_left_out, limit)
        return EncodedPrompt(fitted.prompt, fitted.window, notices)
