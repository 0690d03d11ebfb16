"""Drives the real scheduler with a fake model, which reads its tokens from recordings and its time from a curve."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from bench.sequences import EndlessWriter
from bench.simulation.machine import OURS, WAIT, Machine, Overheads
from bench.simulation.replies import Recording
from minicpm_edge.decoding.context import Context, SegmentOutput
from minicpm_edge.decoding.drafting.prompt_lookup import PromptLookup
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.proposal import Proposal
from minicpm_edge.decoding.runner import ModelRunner
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.decoding.verifier import Rows
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.scheduler import Scheduler

# The planner sees timings this noisy, though it is charged the true ones.
_TIMING_NOISE = 0.05


class _Context(Context):
    def __init__(self, length: int) -> None:
        self.tokens, self.drafting = [0] * length, True


class _Playback(EndlessWriter):
    """The planner is not told where a reply will end: only a budget would be known."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.at = recording, 0

    @property
    def tokens_left(self) -> int:
        return super().tokens_left if self.at < len(self.recording.tokens) - 1 else 0

    def write(self, verdict: Verdict) -> int:
        self.at += len(verdict.tokens)
        return len(verdict.tokens)


class _Runner(ModelRunner):
    """It is its own running pass."""

    def __init__(self, machine: Machine, overheads: Overheads) -> None:
        self._machine, self._overheads, self._jitter = machine, overheads, random.Random(0)
        self._batch: dict[Sequence, Rows] = {}
        self.seconds = self.seen_seconds = 0.0

    def _charge(self, seconds: float) -> None:
        self.seconds += seconds
        self.seen_seconds += seconds * self._jitter.lognormvariate(0, _TIMING_NOISE)

    def start_draft(self, sequences: list[Sequence]) -> dict[Sequence, Callable[[], Proposal]]:
        own = self._overheads
        drafting = self._machine.drafting([sequence.context.length for sequence in sequences], own)
        self._charge(drafting + 2 * WAIT + own.idle_after_verdict + own.idle_after_draft * len(sequences))
        playbacks = {sequence: cast(_Playback, sequence.writer) for sequence in sequences}
        return {s: partial(played.recording.proposals.__getitem__, played.at) for s, played in playbacks.items()}

    def start_pass(self, batch: dict[Sequence, Rows]) -> "_Runner":
        if all(rows.proposal.source != "draft" for rows in batch.values()):
            self._charge(WAIT + self._overheads.idle_after_verdict)
        self._batch = batch
        return self

    def continues(self, sequence: Sequence) -> bool:
        return sequence in self._batch

    def finish(self, sequences: list[Sequence], run_ahead: bool) -> tuple[dict[Sequence, Verdict], "_Runner | None"]:
        segments = [(1 + self._batch[sequence].verified, sequence.context.length) for sequence in sequences]
        self._charge(self._machine.verifying(segments, self._overheads))
        verdicts = {}
        for sequence in sequences:
            played, rows = cast(_Playback, sequence.writer), self._batch[sequence]
            coming = played.recording.tokens[played.at + 1 :]
            accepted = rows.proposal.outcomes(coming[: rows.verified]).count(True)
            verdicts[sequence] = Verdict(SegmentOutput(None, None), 1, coming[: accepted + 1])
        self._batch = dict.fromkeys(sequences, Rows())
        return verdicts, self if run_ahead else None


def play(
    planner: Planner,
    recordings: list[Recording],
    machine: Machine,
    overheads: Overheads = OURS,
    context: int = 512,
    slots: int = 1,
    lookup: bool = True,
) -> float:
    """The seconds until all the replies are written, with `slots` of them running at a time."""
    runner, waiting, running = _Runner(machine, overheads), recordings[::-1], list[Sequence]()
    scheduler = Scheduler(planner, runner=runner, clock=lambda: runner.seen_seconds)

    def admit() -> list[Sequence]:
        running[:] = [sequence for sequence in running if sequence.decoding]
        while waiting and len(running) < slots:
            recording, sampler = waiting.pop(), Sampler(cast(Any, None), Sampling(), 0, 0)
            sequence = Sequence(
                _Context(context), recording.tokens[:1], sampler, _Playback(recording), planner.begin(None)
            )
            sequence.has_written = True
            sequence.lookup = PromptLookup(recording.prompt + sequence.pending) if lookup else None
            running.append(sequence)
            scheduler.rest()  # Its prefill, which is not charged, would end what was started ahead.
        return running

    while waiting or running:
        scheduler.step(admit)
    return runner.seconds
