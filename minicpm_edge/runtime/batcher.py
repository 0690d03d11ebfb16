"""What lives on the MLX thread: the models, their warm contexts, and the running of one request."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import mlx.core as mx

from minicpm_edge.checkpoint.pair import Pair
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.loop import Decoder
from minicpm_edge.decoding.planning.scheduler import Round
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.decoding.verifier import first_token
from minicpm_edge.errors import ModelError
from minicpm_edge.events import Event, Prefill, Reply, Stats
from minicpm_edge.models.matrix import arrays_in
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.pool import Pool
from minicpm_edge.runtime.request import Request
from minicpm_edge.runtime.threads import EXITING, without_locals
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.writer import ReplyWriter


def default_precision() -> str:
    """The CPU's 16-bit and quantized kernels are scalar, so there float32 is much the faster."""
    return "native" if mx.default_device().type == mx.gpu else "float32"


def clear_memory() -> None:
    mx.synchronize()
    mx.clear_cache()


class Batcher:
    def __init__(
        self, name: str, pair: Pair, as_float32: bool, draft_bits: int, tokenizer: Tokenizer, cache_bytes: int
    ) -> None:
        self._name, self._build = name, partial(pair.build, as_float32, draft_bits)
        self.tokenizer, self._cache_bytes = tokenizer, cache_bytes
        self.decoder = Decoder()
        self.watch: Callable[[Round], None] = lambda played: None  # for benchmarks
        self._unread: list[list[mx.array]] = []

    def _unread_bytes(self) -> int:
        return sum(array.nbytes for part in self._unread for array in part)

    def read_more(self) -> tuple[int, int]:
        """Read the next part of the weights, and give the bytes done and in all."""
        try:
            if not self._unread:
                self.target, self.draft = self._build()
                self.pool = Pool(self.target, self.draft, self._cache_bytes)
                self._unread = list(map(arrays_in, self.target.parts() + (self.draft.parts() if self.draft else [])))
                self._weight_bytes = self._unread_bytes()
                self._unread = list(filter(None, self._unread))
            mx.eval(self._unread.pop(0))
        except (RuntimeError, MemoryError, ValueError) as cause:
            raise ModelError(f"MLX could not load {self._name}: {cause}. Run `minicpm-edge doctor`.") from None
        mx.clear_cache()
        return self._weight_bytes - self._unread_bytes(), self._weight_bytes

    def release(self) -> None:
        for name in ("target", "draft", "pool"):
            vars(self).pop(name, None)
        self._unread = []
        clear_memory()

    def answer(self, request: Request, channel: Channel) -> None:
        """A request that fails takes its context with it, so nothing half-written is ever reused."""
        if EXITING.is_set():
            channel.cancel()
        if not channel.start():
            return
        try:
            channel.finish(self._reply(request, channel.put, lambda: channel.cancelled or EXITING.is_set()))
        except BaseException as cause:
            error = ModelError(
                f"{self._name} failed while writing a reply ({type(cause).__name__}: {cause}). "
                "The engine is still usable. If memory ran out, lower max_context."
            )
            error.__cause__ = without_locals(cause)
            channel.finish(error)

    def _reply(self, request: Request, emit: Callable[[Event], None], cancelled: Callable[[], bool]) -> Reply:
        began = perf_counter() - request.prepare_seconds  # Tokenizing counts, and waiting in the queue does not.
        drafting = self.draft is not None and request.schedule != "off"
        context = self.pool.take(request.prompt, request.owner, drafting)
        reply = _Generation(self, request, context, emit, cancelled, began).run()
        self.pool.give_back(context, request.owner)
        return reply


class _Generation:
    def __init__(
        self,
        runtime: Batcher,
        request: Request,
        context: Context,
        emit: Callable[[Event], None],
        cancelled: Callable[[], bool],
        began: float,
    ) -> None:
        self._runtime, self._request, self._context = runtime, request, context
        self._emit, self._cancelled, self._began = emit, cancelled, began
        self._writer = ReplyWriter(runtime.tokenizer, request.rules, emit)
        self._cached = context.length
        self._prefill_began = perf_counter()
        self._first_token_at: float | None = None
        self._rounds = self._round_tokens = self._drafted = self._accepted = 0

    def run(self) -> Reply:
        request, writer = self._request, self._writer
        for notice in request.notices:
            writer.notice(notice)
        self._emit(Prefill(self._cached, len(request.prompt)))
        # It goes round a second time only when the reasoning has had to be closed.
        while not self._cancelled():
            if writer.must_close_reasoning:
                writer.close_reasoning()
            if writer.finish_reason:
                break
            self._write()
            self._context.rewind(len(request.prompt) + max(len(writer.tokens) - 1, 0))
        return writer.finish(self._stats())

    def _write(self) -> None:
        request, context, writer = self._request, self._context, self._writer
        for logits in context.prefill((request.prompt + writer.tokens)[context.length :]):
            if logits is None:
                self._emit(Prefill(min(context.length, len(request.prompt)), len(request.prompt)))
                if self._cancelled():
                    return
        assert logits is not None
        sampler = Sampler(request.sampling, request.seed, logits.shape[-1], writer.tokens)
        anchor = first_token(logits, context.length, sampler)
        if self._first_token_at is None:
            self._first_token_at = perf_counter()
            self._emit(Prefill(len(request.prompt), len(request.prompt)))
        writer.commit([anchor])
        if self._interrupted():
            return
        decoder = self._runtime.decoder
        for played in decoder.rounds(
            context, anchor, writer.tokens_left, sampler, request.schedule, request.acceptance
        ):
            self._count(played, writer.commit(played.tokens))
            self._runtime.pool.make_room(context.nbytes)
            if self._interrupted():
                return

    def _interrupted(self) -> bool:
        return bool(self._writer.finish_reason) or self._writer.must_close_reasoning or self._cancelled()

    def _count(self, played: Round, committed: int) -> None:
        self._rounds += 1
        self._round_tokens += committed
        self._drafted += len(played.plan.chosen)
        self._accepted += min(committed, len(played.tokens) - 1)
        self._runtime.watch(played)

    def _stats(self) -> Stats:
        now, first, written = perf_counter(), self._first_token_at, len(self._writer.tokens)
        decode_seconds = now - first if first and written > 1 else 0.0
        return Stats(
            prompt_tokens=len(self._request.prompt),
            cached_tokens=self._cached,
            completion_tokens=written,
            rounds=self._rounds,
            tokens_per_round=self._round_tokens / self._rounds if self._rounds else 0.0,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            first_token_seconds=first - self._began if first else 0.0,
            prefill_seconds=(first or now) - self._prefill_began,
            decode_seconds=decode_seconds,
            tokens_per_second=(written - 1) / decode_seconds if decode_seconds else 0.0,
            seed=self._request.seed,
        )
