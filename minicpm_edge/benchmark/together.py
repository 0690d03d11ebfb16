"""Several requests at once, timed from the first request to the last token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from minicpm_edge.api.engine import Engine
from minicpm_edge.benchmark.arms import empty_caches, separate_session
from minicpm_edge.runtime.session import LocalSession


@dataclass(frozen=True)
class BatchTiming:
    seconds: float
    tokens: list[int]  # this and the rest have an entry for each request
    first_token_at: list[float]
    last_token_at: list[float]


# Takes greedy prompts and the most tokens for each.
BatchArm = Callable[[Sequence[list[int]], int], BatchTiming]


class EngineBatchArm:
    def __init__(self, session: LocalSession, schedule: str = "auto", at_once: bool = True) -> None:
        self._session, self._schedule, self._at_once = separate_session(session), schedule, at_once

    def __call__(self, prompts: Sequence[list[int]], max_tokens: int) -> BatchTiming:
        empty_caches(self._session)
        engine, began = Engine(self._session), perf_counter()
        options = {"max_tokens": max_tokens, "temperature": 0, "schedule": self._schedule}
        asking = ((perf_counter() - began, engine.stream(prompt, **options)) for prompt in prompts)  # type: ignore[arg-type]
        asked = [(at, stream.wait().stats) for at, stream in (list(asking) if self._at_once else asking)]
        seconds = perf_counter() - began
        first = [at + stats.queued_seconds + stats.first_token_seconds for at, stats in asked]
        last = [at + stats.decode_seconds for at, (_, stats) in zip(first, asked, strict=True)]
        return BatchTiming(seconds, [stats.completion_tokens for _, stats in asked], first, last)
