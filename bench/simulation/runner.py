"""Drives the real loop with a fake model, which reads its tokens from recordings and its time from a curve."""

import random
from functools import partial
from typing import Any, cast

from bench.sequences import EndlessWriter
from bench.simulation.machine import OURS, WAIT, Machine, Overheads
from bench.simulation.replies import Recording
from minicpm_edge.decoding.context import Context, SegmentOutput
from minicpm_edge.decoding.drafting.draft import PendingProposals
from minicpm_edge.decoding.drafting.drafter import Drafter
from minicpm_edge.decoding.drafting.prompt_lookup import PromptLookup
from minicpm_edge.decoding.loop import Loop
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Plan
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.decoding.verifier import Verifier
from minicpm_edge.options import Sampling

# The planner sees timings with this much noise, but is charged the true ones.
_TIMING_NOISE = 0.05


class _TokensOnlyContext(Context):
    def __init__(self, length: int) -> None:
        self.tokens, self.drafting = [0] * length, True


class _RecordedWriter(EndlessWriter):
    """The planner is not told where a reply will end: only a budget would be known."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.at = recording, 0

    @property
    def tokens_left(self) -> int:
        return super().tokens_left if self.at < len(self.recording.tokens) - 1 else 0

    def write(self, verdict: Verdict) -> int:
        self.at += len(verdict.tokens)
        return len(verdict.tokens)


class _Device:
    """It keeps the simulated time, and stands in for the draft."""

    def __init__(self, machine: Machine, overheads: Overheads) -> None:
        self.machine, self.overheads, self._jitter = machine, overheads, random.Random(0)
        self.seconds = self.seen_seconds = 0.0

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        self.seen_seconds += seconds * self._jitter.lognormvariate(0, _TIMING_NOISE)

    def start_draft(self, sequences: list[Sequence]) -> PendingProposals:
        if sequences:
            own = self.overheads
            drafting = self.machine.drafting([sequence.context.length for sequence in sequences], own)
            self.charge(drafting + 2 * WAIT + own.idle_after_verdict + own.idle_after_draft * len(sequences))
        writers = {sequence: cast(_RecordedWriter, sequence.writer) for sequence in sequences}
        return {s: partial(writer.recording.proposals.__getitem__, writer.at) for s, writer in writers.items()}


class _RecordedVerifier(Verifier):
    def __init__(self, device: _Device) -> None:
        self._device, self._is_ahead = device, False

    @property
    def running_ahead(self) -> bool:
        return self._is_ahead

    def next_batch(self, running: list[Sequence]) -> list[Sequence]:
        return running

    def verify(self, plan: Plan[Sequence]) -> dict[Sequence, Verdict]:
        device, decisions = self._device, plan.decisions
        if not self._is_ahead and all(decision.offer.proposal.source != "draft" for decision in decisions.values()):
            device.charge(WAIT + device.overheads.idle_after_verdict)
        segments = [(1 + decision.verified, sequence.context.length) for sequence, decision in decisions.items()]
        device.charge(device.machine.verifying(segments, device.overheads))
        verdicts = {}
        for sequence, decision in decisions.items():
            writer = cast(_RecordedWriter, sequence.writer)
            coming = writer.recording.tokens[writer.at + 1 :]
            accepted = decision.offer.proposal.outcomes(coming[: decision.verified]).count(True)
            verdicts[sequence] = Verdict(SegmentOutput(None, None), 1, coming[: accepted + 1])
        self._is_ahead = plan.stays_plain
        return verdicts

    def stop(self) -> None:
        self._is_ahead = False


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
    device, waiting, running = _Device(machine, overheads), recordings[::-1], list[Sequence]()
    drafter = Drafter(planner, device.start_draft)
    loop = Loop(planner, drafter, _RecordedVerifier(device), clock=lambda: device.seen_seconds)
    while waiting or running:
        while waiting and len(running) < slots:
            recording, sampler = waiting.pop(), Sampler(cast(Any, None), Sampling(), 0, 0)
            anchor, writer = recording.tokens[:1], _RecordedWriter(recording)
            found = PromptLookup(recording.prompt + anchor) if lookup else None
            running.append(
                Sequence(
                    _TokensOnlyContext(context),
                    anchor,
                    sampler,
                    writer,
                    planner.begin(None),
                    lookup=found,
                    has_written=True,
                )
            )
            loop.stop()  # Its prefill, which is not charged, would end the work that was started ahead.
        loop.step(running)
        running = [sequence for sequence in running if sequence.decoding]
    return device.seconds
