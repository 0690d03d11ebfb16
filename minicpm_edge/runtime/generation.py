"""A request, from its arrival to its reply. While it runs it has a `Sequence`, and is that sequence's `Writer`."""

from collections.abc import Iterator
from time import perf_counter

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.prompt_lookup import PromptLookup, RecentReplies
from minicpm_edge.decoding.drafting.whitespace import WhitespacePredictor
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Decision, Speculation
from minicpm_edge.decoding.sampling.logprobs import read_logprobs
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.events import Prefill, Reply, Round, Stats, TokenLogprob
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.pool import Wanted
from minicpm_edge.runtime.prompt_cache.store import Store
from minicpm_edge.runtime.request import PreparedRequest
from minicpm_edge.text.reply.writer import ReplyWriter
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.vocabulary import entry_bytes


class Generation:
    def __init__(self, prepared: PreparedRequest, channel: Channel, tokenizer: Tokenizer, has_draft: bool) -> None:
        self.prepared, self.channel, self.partition = prepared, channel, prepared.request.partition
        self.writer = ReplyWriter(tokenizer, prepared.rules, channel.put)
        self._tokenizer = tokenizer
        self._logprobs: list[TokenLogprob] | None = None if prepared.request.options.logprobs is None else []
        self._prefill_done: int | None = None
        self._kept = 0  # how many of the last verdict's tokens belong to the reply
        self._restoring: Iterator[None] | None = None
        self.sequence: Sequence | None = None  # while it is running
        self.retries_alone = False  # it was in a batch whose pass failed
        self.waits_for_prefix = False  # it waits while another request prefills the prefix that they share
        self.drafting = has_draft and prepared.request.options.schedule != "off"
        self.client = prepared.request.connection, prepared.request.options.client
        self.waits_since = perf_counter()
        self._admitted_at: float | None = None
        self._first_token_at: float | None = None
        self._cached = self._rounds = self._round_tokens = self._drafted = self._accepted = 0

    @property
    def tokens(self) -> list[int]:
        return self.prepared.prompt + self.writer.tokens

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.tokens, self.partition, self.drafting, self.prepared.steps)

    @property
    def _sampling(self) -> Sampling:
        request = self.prepared.request
        return request.sampling if self.writer.answering else request.reasoning_sampling

    @property
    def length(self) -> int:
        return len(self.prepared.prompt) + len(self.writer.tokens)

    @property
    def tokens_left(self) -> int:
        return 0 if self.writer.finish_reason else self.writer.tokens_left

    @property
    def over(self) -> bool:
        return (not self.tokens_left and self._prefilled) or self.channel.cancelled

    def start(self, context: Context, planner: Planner, recent: RecentReplies, whitespace: WhitespacePredictor) -> None:
        """Begin, or go on after being preempted, with a context that holds the first of its tokens."""
        prepared, written = self.prepared, self.writer.tokens
        options, sampling = prepared.request.options, self._sampling
        kernels, vocab_size = context.target.kernels, context.target.config.vocab_size
        sampler = Sampler(kernels, sampling, prepared.seed, vocab_size, written, options.acceptance == "rejection")
        is_auto = options.schedule == "auto"
        settings = (repr(sampling), sampler.rejection, bool(prepared.request.grammar))
        looks_up = is_auto and not sampler.rejection
        context.reserve(self.length)
        self.sequence = Sequence(
            context,
            pending=self.tokens[context.length :],
            sampler=sampler,
            writer=self,
            speculation=planner.begin(settings) if is_auto else Speculation(),
            schedule=options.schedule,
            end_ids=prepared.rules.end_ids,
            lookup=PromptLookup(self.tokens, recent) if looks_up else None,
            whitespace=whitespace if looks_up else None,
            has_written=bool(written),
        )
        if self._admitted_at is None:
            self._admitted_at, self._cached = perf_counter(), context.length
            for notice in prepared.notices:
                self.writer.notice(notice)
            self._report_prefill(context.length)
        self.steer(sampler)

    def restore_from(self, store: Store, row_seconds: float | None) -> None:
        assert self.sequence
        self._restoring = store.restore(self.sequence, self.prepared.steps, row_seconds)

    def restore_more(self) -> bool:
        """Restores the next part of the prompt from the disk cache, and returns whether more is to come."""
        if self._restoring and self.sequence:
            context, before = self.sequence.context, self.sequence.context.length
            if next(self._restoring, "done") == "done":
                self._restoring = None
            if not self.writer.tokens:
                self._cached += context.length - before
        return self._restoring is not None

    def report_progress(self) -> None:
        if self.sequence and not self._prefilled:
            self._report_prefill(self.sequence.context.length)

    def _report_prefill(self, done: int) -> None:
        if done != self._prefill_done:
            self._prefill_done = done
            self.channel.put(Prefill(done, len(self.prepared.prompt)))

    @property
    def _prefilled(self) -> bool:
        return self._prefill_done == len(self.prepared.prompt)

    def stop(self) -> Context | None:
        """Stop running, and let go of the context."""
        sequence, self.sequence, self._restoring = self.sequence, None, None
        return sequence.context if sequence else None

    def write(self, verdict: Verdict) -> int:
        self._report_prefill(len(self.prepared.prompt))
        self._first_token_at = self._first_token_at or perf_counter()
        self._kept = self.writer.commit(verdict.tokens)
        if self._logprobs is not None and verdict.output.logits is not None and self._kept:
            tokens = verdict.tokens[: self._kept]
            found = read_logprobs(verdict.output.logits, tokens, self.prepared.request.options.logprobs)
            for token, (logprob, top) in zip(tokens, found, strict=True):
                self._logprobs.append(self._odds(token, logprob, [self._odds(*other, []) for other in top]))
                is_answer = (
                    len(self._logprobs) > self.writer.reasoning_tokens and token not in self.prepared.rules.end_ids
                )
                if is_answer and self.prepared.rules.deltas:
                    self.channel.put(self._logprobs[-1])
        return self._kept

    def steer(self, sampler: Sampler) -> None:
        forced = self.writer.forced_tokens()
        sampler.steer(self._sampling, self.prepared.guide if self.writer.answering else None, forced)

    def record(self, decision: Decision, tokens: list[int], seconds: float) -> None:
        proposal = decision.offer.proposal
        accepted = min(self._kept, len(tokens) - 1)
        self._rounds += 1
        self._round_tokens += self._kept
        self._drafted += decision.verified
        self._accepted += accepted
        if self.prepared.request.options.trace:
            traced = Round(
                source=proposal.source if proposal.tokens else "none",
                proposed=[self._tokenizer.decode([token]) for token in proposal.tokens],
                chances=decision.chances,
                verified=decision.verified,
                reason=decision.reason,
                accepted=accepted,
                written=[self._tokenizer.decode([token]) for token in tokens[: self._kept]],
                seconds=seconds,
            )
            self.channel.put(traced)

    def _odds(self, token: int, logprob: float, top: list[TokenLogprob]) -> TokenLogprob:
        text = self._tokenizer.decode([token])
        data = entry_bytes(self._tokenizer.entry(token)) if "\ufffd" in text else text.encode()
        return TokenLogprob(token, text, logprob, top, list(data))

    def reply(self) -> Reply:
        if not self._prefilled and not self.prepared.request.writes:
            self.writer.finish_reason = None
        as_written = self.writer.tokens_match_text
        reply = self.writer.finish(self._stats(), self._logprobs)
        if as_written:
            self.prepared.note_reply_ids(reply)
        return reply

    def _stats(self) -> Stats:
        now, first, written, prepared = perf_counter(), self._first_token_at, len(self.writer.tokens), self.prepared
        admitted = self._admitted_at or now
        decode_seconds = now - first if first and written > 1 else 0.0
        return Stats(
            prompt_tokens=len(prepared.prompt),
            cached_tokens=self._cached,
            completion_tokens=written,
            reasoning_tokens=self.writer.reasoning_tokens,
            rounds=self._rounds,
            tokens_per_round=self._round_tokens / self._rounds if self._rounds else 0.0,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            queued_seconds=max(0.0, admitted - prepared.request.asked_at - prepared.prepare_seconds),
            first_token_seconds=prepared.prepare_seconds + first - admitted if first else 0.0,
            prefill_seconds=(first or now) - admitted,
            decode_seconds=decode_seconds,
            tokens_per_second=(written - 1) / decode_seconds if decode_seconds else 0.0,
            seed=prepared.seed,
        )
