"""The things that a benchmark compares. Each takes the same token ids, and is timed in the same way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from time import perf_counter
from typing import Any, TypeVar

import mlx.core as mx

from minicpm_edge.api.engine import Engine
from minicpm_edge.decoding.loop import Loop
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.events import Round, Text
from minicpm_edge.options import Sampling, Schedule
from minicpm_edge.runtime.admission import Admission
from minicpm_edge.runtime.loaded_models import usable_memory
from minicpm_edge.runtime.scheduler import Scheduler
from minicpm_edge.runtime.session import LocalSession
from minicpm_edge.runtime.threads import MLX_THREAD

T = TypeVar("T")
DRAFT_ON, DRAFT_OFF, FIXED, MLX_LM = "draft on", "draft off", "fixed", "mlx-lm"
LLAMA_CPP, LLAMA_CPP_DRAFT = "llama.cpp", "llama.cpp, draft on"
WIRED, FREE = "draft on, wired", "draft off, no schema"


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    warm: bool = False  # whether the arm may reuse what its last task left in the cache
    schema: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ReplyTiming:
    tokens: list[int]
    prompt_tokens: int
    cached_tokens: int = 0
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last
    waits: list[float] = field(default_factory=list)  # the gaps between streamed tokens
    rounds: list[dict[str, Any]] = field(default_factory=list)
    parsed: Any = None
    accepted: int = 0  # draft tokens, for an arm that does not report its rounds
    peak_bytes: int = 0  # in MLX, the weights included

    @property
    def tokens_per_second(self) -> float | None:
        return (len(self.tokens) - 1) / self.decode_seconds if len(self.tokens) > 1 else None


Arm = Callable[[Task], ReplyTiming]


# As results store them.
_SOURCES = {"none": "plain", "draft": "chain", "lookup": "copy", "grammar": "copy"}


def _record(played: Round) -> dict[str, Any]:
    decided = zip(played.chances, played.proposed, played.written, strict=False)
    rated = [[round(chance, 3), proposed == written] for chance, proposed, written in decided]
    return {
        "source": _SOURCES[played.source],
        "rows": 1 + played.verified,
        "accepted": played.accepted,
        "confidences": rated if played.source == "draft" else [],
    }


def separate_session(session: LocalSession, planner: Planner | None = None) -> LocalSession:
    """A session on the same weights with a planner of its own, so that an arm learns nothing from the other arms."""
    first = session.inside(lambda scheduler: scheduler)
    admission = Admission(first.admission.slots, first.admission.memory)
    scheduler = Scheduler(session.info.model, lambda: first.models, admission, Loop(planner or Planner()))
    pair, kernels, prompter = session.pair, session.kernels, session.prompter
    separate = LocalSession(session.info, pair, kernels, prompter, scheduler, session.cache_folder, session.has_loaded)
    separate.inside(lambda own: own.models)
    return separate


def empty_caches(session: LocalSession) -> None:
    """The next request finds no warm context, and no earlier reply to look up."""
    session.drop(lambda owner: True)


class EngineArm:
    def __init__(self, session: LocalSession, schedule: Schedule, planner: Planner | None = None) -> None:
        self._session, self._schedule = separate_session(session, planner), schedule

    def __call__(self, task: Task) -> ReplyTiming:
        self._session.drop(lambda owner: not task.warm)  # Even a warm task cannot look up an earlier reply.
        options: dict[str, Any] = vars(task.sampling) | {
            "max_tokens": task.max_tokens,
            "seed": task.seed,
            "schema": task.schema,
        }
        with Engine(self._session).stream(task.prompt, schedule=self._schedule, trace=True, **options) as stream:
            events = [(perf_counter(), event) for event in stream]
        assert stream.reply
        stats = stream.reply.stats
        return ReplyTiming(
            tokens=stream.reply.tokens,
            prompt_tokens=stats.prompt_tokens,
            cached_tokens=stats.cached_tokens,
            first_token_seconds=stats.first_token_seconds,
            decode_seconds=stats.decode_seconds,
            parsed=stream.reply.parsed,
            waits=waits_between([moment for moment, event in events if isinstance(event, Text)]),
            rounds=[_record(event) for _, event in events if isinstance(event, Round)],
        )


def with_peak_memory(arm: EngineArm, session: LocalSession) -> Arm:
    """Make it before any other arm loads, so that only the session's own weights are counted."""
    weights = session.inside(lambda _: mx.get_active_memory())

    def start() -> int:
        mx.synchronize()
        mx.reset_peak_memory()
        return mx.get_active_memory()

    def run(task: Task) -> ReplyTiming:
        if not task.warm:
            empty_caches(session)
        before = MLX_THREAD.call(start)
        timing = arm(task)
        return (
            timing
            if task.warm
            else replace(timing, peak_bytes=weights + max(0, MLX_THREAD.call(mx.get_peak_memory) - before))
        )

    return run


def with_wired_limit(arm: Arm) -> Arm:
    """On a Mac. mlx-lm's commands raise this limit and we do not, so a fair comparison shows what it is worth."""

    def run(task: Task) -> ReplyTiming:
        before = MLX_THREAD.call(lambda: mx.set_wired_limit(usable_memory()))
        try:
            return arm(task)
        finally:
            MLX_THREAD.call(lambda: mx.set_wired_limit(before))

    return run


def waits_between(moments: list[float]) -> list[float]:
    return [round(later - earlier, 6) for earlier, later in pairwise(moments)]


def in_rotating_order(arms: Mapping[str, T], trial: int) -> Iterator[tuple[str, T]]:
    """A different order for each trial, so that no arm always runs first, or always after the same one."""
    order = list(arms.items())
    shift = trial // 2 % len(order)
    order = order[shift:] + order[:shift]
    return reversed(order) if trial % 2 else iter(order)
