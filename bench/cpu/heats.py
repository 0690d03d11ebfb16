"""One comparison in a race.

Our schedules and llama.cpp's settings run the same tasks in turn, and its best setting counts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minicpm_edge.benchmark.arms import Arm, EngineArm, Task, in_rotating_order
from minicpm_edge.benchmark.llama_cpp import LlamaCppArm
from minicpm_edge.benchmark.statistics import estimate
from minicpm_edge.benchmark.together import EngineBatchArm
from minicpm_edge.cli.console import progress_bar
from minicpm_edge.kernels.cpu.cores import thread_count
from minicpm_edge.options import Schedule
from minicpm_edge.runtime.session import LocalSession

_CONTEXT, _BLOCK = 1024, 7
# How much was done, and in how many seconds.
Lap = tuple[float, float]
# llama-server's flags, by name.
PeerFlags = Mapping[str, list[str]]


def tokens(arm: Arm, task: Task) -> Lap:
    timing = arm(task)
    return len(timing.tokens) - 1, timing.decode_seconds


def rounds(arm: Arm, task: Task) -> Lap:
    """llama.cpp drafts fewer tokens near the end of a reply, so the time of that stretch is subtracted."""
    counts, seconds = [], []
    for timing in (arm(replace(task, max_tokens=task.max_tokens + _BLOCK)), arm(replace(task, max_tokens=1 + _BLOCK))):
        counts.append(len(timing.rounds) or len(timing.tokens) - 1 - timing.accepted)
        seconds.append(timing.decode_seconds)
    return counts[0] - counts[1], seconds[0] - seconds[1]


def prefill(arm: Arm, task: Task) -> Lap:
    return len(task.prompt), arm(replace(task, max_tokens=1)).first_token_seconds


def _together(arm: EngineBatchArm | LlamaCppArm, tasks: Sequence[Task]) -> Lap:
    run = arm.batch if isinstance(arm, LlamaCppArm) else arm
    timing = run([task.prompt for task in tasks], tasks[0].max_tokens)
    return sum(timing.tokens), timing.seconds


def _rate(laps: Sequence[Lap]) -> float:
    return sum(amount for amount, _ in laps) / sum(seconds for _, seconds in laps)


@dataclass(frozen=True)
class Heat:
    what: str
    ours: dict[str, list[Lap]]  # the first is the one that counts
    theirs: dict[str, list[Lap]]

    @property
    def laps(self) -> list[Lap]:
        return next(iter(self.ours.values()))

    @property
    def rate(self) -> float:
        return _rate(self.laps)

    def _lead_over(self, others: list[Lap]) -> list[str]:
        median = estimate([_rate([a]) / _rate([b]) for a, b in zip(self.laps, others, strict=True) if a[0] and b[0]])
        return [f"{_rate(others):.3g}", f"{self.rate / _rate(others):.2f}x", median.show(2) if median else "-"]

    def against_the_best(self) -> list[str]:
        best = max(self.theirs, key=lambda name: _rate(self.theirs[name]), default=None)
        return [self.what, f"{self.rate:.3g}", *([best, *self._lead_over(self.theirs[best])] if best else "----")]

    def against_each(self) -> Iterator[list[str]]:
        for name, laps in [*self.ours.items(), *self.theirs.items()][1:]:
            yield [self.what, f"ours, {name}" if name in self.ours else f"llama.cpp, {name}", *self._lead_over(laps)]


@dataclass(frozen=True)
class Track:
    """The first task of a heat only warms up."""

    session: LocalSession
    gguf: Path | None
    repeats: int

    def alone(
        self, what: str, lap: Callable[[Arm, Task], Lap], tasks: list[Task], ours: list[Schedule], theirs: PeerFlags
    ) -> Heat:
        return self._run(what, lap, tasks, {name: EngineArm(self.session, name) for name in ours}, theirs, slots=1)

    def together(self, what: str, groups: list[list[Task]], ours: list[Schedule], theirs: PeerFlags) -> Heat:
        arms: dict[str, Any] = {name: EngineBatchArm(self.session, name) for name in ours}
        return self._run(what, _together, groups, arms, theirs, slots=len(groups[0]))

    def _run(
        self,
        what: str,
        lap: Callable[..., Lap],
        tasks: list[Any],
        ours: dict[str, Any],
        settings: PeerFlags,
        slots: int,
    ) -> Heat:
        with ExitStack() as stack:
            theirs = {}
            if self.gguf:
                for name, flags in settings.items():
                    server = LlamaCppArm(self.gguf, _CONTEXT, ["-t", str(thread_count()), *flags], slots)
                    theirs[name] = stack.enter_context(closing(server))
            laps: dict[str, list[Lap]] = {name: [] for name in ours | theirs}
            bar = stack.enter_context(progress_bar())
            for trial, task in enumerate(bar.track(tasks[:1] + tasks[1:] * self.repeats, description=what)):
                for name, arm in in_rotating_order(ours | theirs, trial):
                    laps[name].append(lap(arm, task))
        return Heat(what, *({name: laps[name][1:] for name in side} for side in (ours, theirs)))
