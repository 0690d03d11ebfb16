"""One request on the MLX thread: it is admitted, stepped, perhaps paused, and ended."""

from time import perf_counter

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.continuation import Continuation
from minicpm_edge.decoding.drafting.copies import CopyIndex, RecentReplies
from minicpm_edge.decoding.loop import Outcome
from minicpm_edge.decoding.planning.guesses import GuessSource
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.events import Prefill, Reply, Stats
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.request import Request
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.writer import ReplyWriter


class Generation:
    def __init__(self, request: Request, channel: Channel, tokenizer: Tokenizer, has_draft: bool) -> None:
        self.request, self.channel = request, channel
        self.writer = ReplyWriter(tokenizer, request.rules, channel.put)
        self.continuation: Continuation | None = None  # while it is running
        self.suspect = False  # it was in a pass that failed, and now runs alone
        self.following = False  # it waits for another to read the start of its prompt
        self.drafting = has_draft and request.options.schedule != "off"
        self._admitted_at: float | None = None
        self._first_token_at: float | None = None
        self._cached = self._rounds = self._round_tokens = self._drafted = self._accepted = 0

    @property
    def tokens(self) -> list[int]:
        return self.request.prompt + self.writer.tokens

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.writer.tokens)

    @property
    def over(self) -> bool:
        return bool(self.writer.finish_reason) or self.channel.cancelled

    def start(self, context: Context, planner: Planner, recent: RecentReplies) -> None:
        """Begin, or go on after a pause, with a context that holds the first of its tokens."""
        request, written = self.request, self.writer.tokens
        rejection = request.options.acceptance == "rejection"
        sampler = Sampler(request.sampling, request.seed, context.target.config.vocab_size, written, rejection)
        scheduled, block_size = (
            request.options.schedule == "auto",
            context.draft.config.block_size if context.draft else 0,
        )
        drafted: GuessSource = (
            "plain" if not context.drafting else "tree" if scheduled and not sampler.rejection else "chain"
        )
        outlook = planner.begin(repr(request.sampling), drafted, scheduled, self.writer.tokens_left, block_size)
        copies = (
            CopyIndex(self.tokens, recent) if scheduled and planner.tuning.copies and not sampler.rejection else None
        )
        unread, anchor = self.tokens[context.length : -1 if written else None], written[-1] if written else None
        context.reserve(self.length)
        self.continuation = Continuation(context, unread, sampler, outlook, request.rules.end_ids, anchor, copies)
        if self._admitted_at is None:
            self._admitted_at, self._cached = perf_counter(), context.length
            for notice in request.notices:
                self.writer.notice(notice)
            self.channel.put(Prefill(context.length, len(request.prompt)))
        self._steer(sampler)

    def commit(self, outcome: Outcome) -> None:
        (verdict, played), continuation, writer = outcome, self.continuation, self.writer
        assert continuation
        if verdict.error:
            raise verdict.error
        if not writer.tokens:
            self.channel.put(Prefill(continuation.context.length, len(self.request.prompt)))
        if not verdict.tokens:
            return
        self._first_token_at = self._first_token_at or perf_counter()
        count = writer.commit(verdict.tokens)
        if count < len(verdict.tokens):
            continuation.take_back(verdict.tokens[count:], writer.tokens[-1])
        if played:
            self._rounds += 1
            self._round_tokens += count
            self._drafted += len(played.plan.chosen)
            self._accepted += min(count, len(verdict.tokens) - 1)
        self._steer(continuation.sampler)

    def _steer(self, sampler: Sampler) -> None:
        sampler.dictated = self.writer.dictation()

    def reply(self) -> Reply:
        return self.writer.finish(self._stats())

    def _stats(self) -> Stats:
        now, first, written, request = perf_counter(), self._first_token_at, len(self.writer.tokens), self.request
        admitted = self._admitted_at or now
        decode_seconds = now - first if first and written > 1 else 0.0
        return Stats(
            prompt_tokens=len(request.prompt),
            cached_tokens=self._cached,
            completion_tokens=written,
            rounds=self._rounds,
            tokens_per_round=self._round_tokens / self._rounds if self._rounds else 0.0,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            queued_seconds=max(0.0, admitted - request.asked_at - request.prepare_seconds),
            first_token_seconds=request.prepare_seconds + first - admitted if first else 0.0,
            prefill_seconds=(first or now) - admitted,
            decode_seconds=decode_seconds,
            tokens_per_second=(written - 1) / decode_seconds if decode_seconds else 0.0,
            seed=request.seed,
        )
