"""One comparison in a race.

Our schedules and llama.cpp's settings run the same tasks in turn, and its best setting counts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minicpm_edge import Error
from minicpm_edge.benchmark.arms import Arm, EngineArm, Task, in_rotating_order
from minicpm_edge.benchmark.llama_cpp import LlamaCppArm, draft_flags
from minicpm_edge.benchmark.statistics import estimate
from minicpm_edge.benchmark.together import EngineBatchArm
from minicpm_edge.cli.console import progress_bar
from minicpm_edge.kernels.cpu.cores import thread_count
from minicpm_edge.options import Schedule
from minicpm_edge.runtime.session import LocalSession

_CONTEXT = 1024
# How much was done, and in how many seconds.
Lap = tuple[float, float]
# llama-server's flags, by name.
PeerFlags = dict[str, list[str]]


def tokens(arm: Arm, task: Task) -> Lap:
    timing = arm(task)
    return len(timing.tokens) - 1, timing.decode_seconds


def recited(arm: Arm, task: Task) -> Lap:
    """The same, for a pair whose every token must be the id after the one before."""
    timing, first = arm(task), task.prompt[-1] + 1
    if timing.tokens != list(range(first, first + task.max_tokens)):
        raise Error("An engine left the script. If the models were kept from an earlier race, delete them.")
    return len(timing.tokens) - 1, timing.decode_seconds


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
        with self.servers(theirs) as servers:
            return self.run(what, lap, tasks, {name: EngineArm(self.session, name) for name in ours}, servers)

    def together(self, what: str, groups: list[list[Task]], ours: list[Schedule], theirs: PeerFlags) -> Heat:
        arms: dict[str, EngineBatchArm] = {name: EngineBatchArm(self.session, name) for name in ours}
        with self.servers(theirs, slots=len(groups[0])) as servers:
            return self.run(what, _together, groups, arms, servers)

    @contextmanager
    def servers(self, settings: PeerFlags, context: int = _CONTEXT, slots: int = 1) -> Iterator[dict[str, LlamaCppArm]]:
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(
                    closing(LlamaCppArm(self.gguf, context, ["-t", str(thread_count()), *flags], slots))
                )
                for name, flags in settings.items()
                if self.gguf
            }

    def run(
        self, what: str, lap: Callable[..., Lap], tasks: list[Any], ours: dict[str, Any], theirs: dict[str, Any]
    ) -> Heat:
        laps: dict[str, list[Lap]] = {name: [] for name in ours | theirs}
        with progress_bar() as bar:
            for trial, task in enumerate(bar.track(tasks[:1] + tasks[1:] * self.repeats, description=what)):
                for name, arm in in_rotating_order(ours | theirs, trial):
                    laps[name].append(lap(arm, task))
        return Heat(what, *({name: laps[name][1:] for name in side} for side in (ours, theirs)))


def drafting_flags(draft: Path, count: int, least_confidence: float = 0) -> PeerFlags:
    name = f"DSpark, {count} drafted" + f" above {least_confidence}" * bool(least_confidence)
    return {name: [*draft_flags(draft), "--spec-draft-n-max", str(count), "--spec-draft-p-min", str(least_confidence)]}
