"""Turns tokens into a reply, one token at a time. The reply ends at the first token that gives any reason to end it."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from minicpm_edge.events import Event, FinishReason, Notice, Reasoning, Reply, Stats, Text, TokenLogprob, ToolCall
from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.call_deltas import CallDeltas
from minicpm_edge.text.reply.calls import MISCALL, OPEN, is_miscall
from minicpm_edge.text.reply.loop_guard import LoopGuard
from minicpm_edge.text.reply.splitter import END_THINK, ReplyPart, Splitter, new_call
from minicpm_edge.text.tokenizer import Detokenizer, Tokenizer

_ENDED = "ended the turn with no answer"
# If only the closing tag cuts it off, a model often goes on reasoning in its answer.
_CLOSING_SENTENCE = "\n\nThat is enough. I will answer now."


@dataclass(frozen=True, kw_only=True)
class ReplyRules:
    max_tokens: int
    end_ids: Set[int]
    stop: Sequence[str] = ()
    think: bool = False
    think_budget: int | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)
    constrained_tools: Set[str] = frozenset()  # whose arguments a grammar constrains
    constrained_answer: bool = False  # the reply is then either calls, or text that has no tags
    steered: bool = False  # a grammar or a prefix takes over where the answer begins
    deltas: bool = False
    given: str = ""  # the answer's first tokens repeat this text, which the caller already has


class ReplyWriter:
    def __init__(self, tokenizer: Tokenizer, rules: ReplyRules, emit: Callable[[Event], None]) -> None:
        self._tokenizer, self._rules, self._emit = tokenizer, rules, emit
        self._detokenizer = Detokenizer(tokenizer)
        self._marker = tokenizer.added.get(OPEN)
        self._splitter = Splitter(
            rules.think, rules.tools, rules.stop, rules.constrained_tools, has_marker=self._marker is not None
        )
        self._deltas = CallDeltas(rules.tools, rules.constrained_tools) if rules.deltas else None
        self._guard = LoopGuard()
        self._why_close: str | None = None  # why the reasoning must be closed
        self._forced: list[int] = []
        self._to_skip, self._undecided = len(rules.given), rules.constrained_answer
        self._events: list[Event] = []
        self.tokens: list[int] = []
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None if rules.max_tokens else "stop"

    @property
    def tokens_left(self) -> int:
        return self._rules.max_tokens - len(self.tokens)

    @property
    def answering(self) -> bool:
        return not (self._splitter.thinking or self._forced)

    @property
    def tokens_match_text(self) -> bool:
        """Whether the tokens are exactly the reply that a history will hold, with nothing cut off and nothing left
        open.
        """
        return self.answering and not (self._splitter.stopped or self._rules.given or self._detokenizer.flush())

    def commit(self, tokens: Sequence[int]) -> int:
        """Takes tokens up to the one that ends the reply, or after which the sampler must be steered.

        It returns how many it took.
        """
        for count, token in enumerate(tokens):
            thinking = self._splitter.thinking
            if thinking and token in self._rules.end_ids:
                if self._rules.steered or not self._splitter.reasoning_ends_in_calls:
                    self._why_close = _ENDED
                    return count
                self._publish(self._splitter.end_reasoning(keep_calls=True))
            self._add(token)
            if (
                self.finish_reason
                or self._must_close()
                or (self._rules.steered and thinking != self._splitter.thinking)
            ):
                return count + 1
        return len(tokens)

    def _must_close(self) -> str | None:
        budget = self._rules.think_budget
        spent = "reached its budget" if budget is not None and len(self.tokens) >= budget else None
        return self._why_close or spent if self._splitter.thinking and not self.finish_reason else None

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, which close the reasoning for the model."""
        if not self._forced and (reason := self._must_close()):
            self.notice(f"The reasoning {reason} after {len(self.tokens):,} tokens, so it was closed.")
            self._forced = self._tokenizer.encode_rendered(f"\n{END_THINK}\n\n")
            sentence = self._tokenizer.encode(_CLOSING_SENTENCE)
            if self.tokens and reason != _ENDED and self.tokens_left >= 2 * len(sentence):
                self._forced[:0] = sentence
        return list(self._forced)

    def notice(self, text: str) -> None:
        self._publish([Notice(text)])

    def _add(self, token: int) -> None:
        self.tokens.append(token)
        if not self.answering:
            self.reasoning_tokens += 1
        ended, thinking = token in self._rules.end_ids, self._splitter.thinking
        if not ended:
            self._publish(self._split(token, self._detokenizer.add(token)))
            if self._splitter.thinking and self._guard.loops_with(token):
                self._why_close = "was going round in a loop"
        if thinking and self.answering and self._to_skip:
            # The template puts these newlines between the reasoning and the prefix.
            self._forced = [token, *self._tokenizer.encode("\n\n")]
        del self._forced[:1]
        if ended or self._splitter.stopped:
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def _split(self, token: int, text: str) -> list[ReplyPart]:
        if self.answering and self._undecided and text.strip("\n"):
            self._undecided = False
            if token != self._marker:
                self._splitter.tools = {}
        if self.answering and self._to_skip:
            text, self._to_skip = text[self._to_skip :], max(0, self._to_skip - len(text))
        return self._splitter.feed(text, reasoning_only=self._rules.steered, is_marker=token == self._marker)

    def _publish(self, events: Sequence[Event]) -> None:
        for event in self._with_deltas(events, self._deltas) if self._deltas else events:
            self._events.append(event)
            self._emit(event)

    def _with_deltas(self, events: Sequence[Event], deltas: CallDeltas) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Text):
                deltas.abandon()
            yield from deltas.ended(event) if isinstance(event, ToolCall) else [event]
        if self._splitter.open_call:
            yield from deltas.grew(self._splitter.open_call)

    def finish(self, stats: Stats, logprobs: list[TokenLogprob] | None) -> Reply:
        """A reply that has not ended by now was cancelled."""
        self._publish(self._splitter.feed(self._detokenizer.flush()[self._to_skip :], final=True))
        text = "".join(event.text for event in self._events if isinstance(event, Text))
        if self.finish_reason == "stop" and self._splitter.tools and not self._splitter.stopped and is_miscall(text):
            self.notice(f"The model wrote a tool call that cannot be read. It is given as a call to {MISCALL}.")
            self._publish([new_call(MISCALL, {"error": "The call was not well formed, so it was not run."})])
        calls = [event for event in self._events if isinstance(event, ToolCall)]
        reason = "stop" if self._splitter.stopped and self.finish_reason else self.finish_reason or "cancelled"
        return Reply(
            text=text,
            reasoning="".join(event.text for event in self._events if isinstance(event, Reasoning)),
            tool_calls=calls,
            tokens=self.tokens,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            stats=stats,
            notices=[event.text for event in self._events if isinstance(event, Notice)],
            logprobs=logprobs,
            stop_string=self._splitter.stop_string,
        )
