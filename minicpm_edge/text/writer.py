"""The one place that commits tokens, one at a time. Of all the reasons to end a reply, the earliest wins."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from minicpm_edge.events import Event, FinishReason, Notice, Reasoning, Reply, Stats, Text, ToolCall
from minicpm_edge.text.loop_guard import LoopGuard
from minicpm_edge.text.schemas import Schema
from minicpm_edge.text.splitter import END_THINK, Splitter
from minicpm_edge.text.tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True, kw_only=True)
class ReplyRules:
    max_tokens: int
    end_ids: Set[int]
    stop: Sequence[str] = ()
    think: bool = False
    think_budget: int | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)


class ReplyWriter:
    def __init__(self, tokenizer: Tokenizer, rules: ReplyRules, emit: Callable[[Event], None]) -> None:
        self._tokenizer, self._rules, self._emit = tokenizer, rules, emit
        self._detokenizer = Detokenizer(tokenizer)
        self._splitter = Splitter(rules.think, rules.tools, rules.stop)
        self._guard = LoopGuard()
        self._looping = False
        self._dictated: list[int] = []
        self._events: list[Event] = []
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None

    @property
    def tokens_left(self) -> int:
        return self._rules.max_tokens - len(self.tokens)

    @property
    def must_close_reasoning(self) -> bool:
        budget = self._rules.think_budget
        spent = budget is not None and len(self.tokens) >= budget
        return self._splitter.thinking and not self.finish_reason and (self._looping or spent)

    def commit(self, tokens: Sequence[int]) -> int:
        """Commit tokens up to the one that ends the reply or its reasoning, and count them."""
        for count, token in enumerate(tokens, start=1):
            self._add(token)
            if self.finish_reason or self.must_close_reasoning:
                return count
        return len(tokens)

    def dictation(self) -> list[int]:
        """The tokens that must come next: the tag that closes the reasoning for the model, as its template would."""
        if self.must_close_reasoning and not self._dictated:
            reason = "was going round in a loop" if self._looping else "reached its budget"
            self.notice(f"The reasoning {reason} after {len(self.tokens):,} tokens, so it was closed.")
            self._dictated = self._tokenizer.encode_rendered(f"\n{END_THINK}\n\n")
        return list(self._dictated)

    def notice(self, text: str) -> None:
        self._publish([Notice(text)])

    def _add(self, token: int) -> None:
        self.tokens.append(token)
        del self._dictated[:1]
        ended = token in self._rules.end_ids
        if not ended:
            self._publish(self._splitter.feed(self._detokenizer.add(token)))
            self._looping = self._splitter.thinking and self._guard.loops_with(token)
        if ended or self._splitter.stopped:
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def _publish(self, events: Sequence[Event]) -> None:
        self._events += events
        for event in events:
            self._emit(event)

    def finish(self, stats: Stats) -> Reply:
        """A reply that has not ended by now was cancelled."""
        self._publish(self._splitter.feed(self._detokenizer.flush(), final=True))
        calls = [event for event in self._events if isinstance(event, ToolCall)]
        reason = "stop" if self._splitter.stopped and self.finish_reason else self.finish_reason or "cancelled"
        return Reply(
            text="".join(event.text for event in self._events if isinstance(event, Text)),
            reasoning="".join(event.text for event in self._events if isinstance(event, Reasoning)),
            tool_calls=calls,
            tokens=self.tokens,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            stats=stats,
            notices=[event.text for event in self._events if isinstance(event, Notice)],
        )
