"""One request on the MLX thread: it is admitted, stepped, perhaps paused, and ended."""

from collections.abc import Iterator
from time import perf_counter

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.continuation import Continuation
from minicpm_edge.decoding.drafting.copies import CopyIndex, RecentReplies
from minicpm_edge.decoding.loop import Decoder, Outcome
from minicpm_edge.decoding.planning.guesses import GuessSource
from minicpm_edge.decoding.sampling.logprobs import read_logprobs
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.decoding.verifier import Verdict
from minicpm_edge.events import Prefill, Reply, Stats, TokenLogprob
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.prompt_cache.store import Store
from minicpm_edge.runtime.request import Request
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.vocabulary import spelled_bytes
from minicpm_edge.text.writer import ReplyWriter


class Generation:
    def __init__(self, request: Request, channel: Channel, tokenizer: Tokenizer, has_draft: bool) -> None:
        self.request, self.channel = request, channel
        self.writer = ReplyWriter(tokenizer, request.rules, channel.put)
        self._tokenizer = tokenizer
        self._logprobs: list[TokenLogprob] | None = None if request.question.options.logprobs is None else []
        self._read_all = False
        self._restoring: Iterator[None] | None = None
        self.continuation: Continuation | None = None  # while it is running
        self.suspect = False  # it was in a pass that failed, and now runs alone
        self.following = False  # it waits for another to read the start of its prompt
        self.drafting = has_draft and request.question.options.schedule != "off"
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
        return (bool(self.writer.finish_reason) and self._read_all) or self.channel.cancelled

    def start(self, context: Context, decoder: Decoder, recent: RecentReplies, store: Store | None) -> None:
        """Begin, or go on after a pause, with a context that holds the first of its tokens."""
        request, written, planner = self.request, self.writer.tokens, decoder.planner
        rejection = request.question.options.acceptance == "rejection"
        kernels, vocab_size = context.target.kernels, context.target.config.vocab_size
        sampler = Sampler(kernels, request.question.sampling, request.seed, vocab_size, written, rejection)
        scheduled, block_size = (
            request.question.options.schedule == "auto",
            context.draft.config.block_size if context.draft else 0,
        )
        drafted: GuessSource = (
            "plain" if not context.drafting else "tree" if scheduled and not sampler.rejection else "chain"
        )
        outlook = planner.begin(
            (repr(request.question.sampling), bool(request.question.grammar)),
            drafted,
            scheduled,
            self.writer.tokens_left,
            block_size,
        )
        outlook.may_branch, outlook.must_read = kernels.takes_trees, request.question.grammar is not None
        copies = (
            CopyIndex(self.tokens, recent) if scheduled and planner.tuning.copies and not sampler.rejection else None
        )
        unread, anchor = self.tokens[context.length : -1 if written else None], written[-1] if written else None
        context.reserve(self.length)
        self.continuation = Continuation(
            context, unread, sampler, outlook, request.rules.end_ids, anchor, copies, decoder.habits
        )
        # The last token is read in any case, for its logits.
        self._restoring = store.restore(context, self.tokens[:-1], decoder.chunker.row_seconds) if store else None
        if self._admitted_at is None:
            self._admitted_at, self._cached = perf_counter(), context.length
            for notice in request.notices:
                self.writer.notice(notice)
            self.channel.put(Prefill(context.length, len(request.prompt)))
        self._steer(sampler)

    def restore_more(self) -> bool:
        """Take the next part of its prompt from the disk, and say whether more is to come from there."""
        if self._restoring and self.continuation:
            context, before = self.continuation.context, self.continuation.context.length
            if next(self._restoring, "done") == "done":
                self._restoring = None
            del self.continuation.unread[: context.length - before]
            if context.length > before and not self.writer.tokens:
                self._cached += context.length - before
                self.channel.put(Prefill(context.length, len(self.request.prompt)))
        return self._restoring is not None

    def leave(self) -> Context | None:
        """Stop running, and let go of the context."""
        continuation, self.continuation, self._restoring = self.continuation, None, None
        return continuation.context if continuation else None

    def commit(self, outcome: Outcome) -> None:
        (verdict, played), continuation, writer = outcome, self.continuation, self.writer
        assert continuation
        if verdict.error:
            raise verdict.error
        self._read_all = not continuation.unread
        if not played and not writer.tokens:
            self.channel.put(Prefill(continuation.context.length, len(self.request.prompt)))
        if not verdict.tokens:
            return
        self._first_token_at = self._first_token_at or perf_counter()
        count = writer.commit(verdict.tokens)
        self._note_logprobs(verdict, count)
        if count < len(verdict.tokens):
            continuation.take_back(verdict.tokens[count:], (writer.tokens or self.request.prompt)[-1])
        if played:
            self._rounds += 1
            self._round_tokens += count
            self._drafted += len(played.plan.chosen)
            self._accepted += min(count, len(verdict.tokens) - 1)
        self._steer(continuation.sampler)

    def _steer(self, sampler: Sampler) -> None:
        sampler.dictated = self.writer.dictation()
        sampler.guide = self.request.guide if self.writer.answering else None

    def _note_logprobs(self, verdict: Verdict, count: int) -> None:
        if self._logprobs is not None and verdict.logits is not None and count:
            tokens = verdict.tokens[:count]
            found = read_logprobs(verdict.logits, verdict.rows[:count], tokens, self.request.question.options.logprobs)
            for token, (logprob, top) in zip(tokens, found, strict=True):
                self._logprobs.append(self._odds(token, logprob, [self._odds(*other, []) for other in top]))

    def _odds(self, token: int, logprob: float, top: list[TokenLogprob]) -> TokenLogprob:
        text = self._tokenizer.decode([token])
        data = spelled_bytes(self._tokenizer.entry(token)) if "\ufffd" in text else text.encode()
        return TokenLogprob(token, text, logprob, top, list(data))

    def reply(self) -> Reply:
        if not self._read_all and not self.request.question.writes:
            self.writer.finish_reason = None
        as_written = self.writer.spells_its_text
        reply = self.writer.finish(self._stats(), self._logprobs)
        if as_written:
            self.request.note_spelling(reply)
        return reply

    def _stats(self) -> Stats:
        now, first, written, request = perf_counter(), self._first_token_at, len(self.writer.tokens), self.request
        admitted = self._admitted_at or now
        decode_seconds = now - first if first and written > 1 else 0.0
        return Stats(
            prompt_tokens=len(request.prompt),
            cached_tokens=self._cached,
            completion_tokens=written,
            reasoning_tokens=self.writer.reasoning_tokens,
            rounds=self._rounds,
            tokens_per_round=self._round_tokens / self._rounds if self._rounds else 0.0,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            queued_seconds=max(0.0, admitted - request.question.asked_at - request.prepare_seconds),
            first_token_seconds=request.prepare_seconds + first - admitted if first else 0.0,
            prefill_seconds=(first or now) - admitted,
            decode_seconds=decode_seconds,
            tokens_per_second=(written - 1) / decode_seconds if decode_seconds else 0.0,
            seed=request.seed,
        )
