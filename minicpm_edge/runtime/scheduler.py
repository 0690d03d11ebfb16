"""The one loop. Plain decoding is a round with nothing proposed, and a prefill's chunk rides in the same pass."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from minicpm_edge.decoding.planning.chunked_prefill import Chunker, Prefilling
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Decision, Offer, Outcome, Timing
from minicpm_edge.decoding.runner import ModelRunner
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.decoding.verifier import Rows
from minicpm_edge.runtime.overlap import Overlap


class Stopwatch:
    """Each lap runs from the last one, unless the thread has done other work in between."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last: float | None = None

    def lap(self) -> float | None:
        began, self._last = self._last, self._clock()
        return None if began is None else self._last - began

    def interrupt(self) -> None:
        self._last = None


class _Batch(NamedTuple):
    rows: dict[Sequence, Rows]
    decisions: dict[Sequence, Decision]  # of those that decode; the others prefill
    run_ahead: bool
    ran_ahead: bool  # its pass was started by the step before


class Scheduler:
    def __init__(
        self,
        planner: Planner | None = None,
        chunker: Chunker | None = None,
        runner: ModelRunner | None = None,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.planner, self.chunker = planner or Planner(), chunker or Chunker()
        self.stopwatch = Stopwatch(clock)
        self._overlap = Overlap(self.planner, runner or ModelRunner())

    def step(self, admit: Callable[[], list[Sequence]]) -> None:
        """One round for every running sequence, in one pass of the target."""
        running = admit()
        offers = self._overlap.propose(running)
        batch = self._plan(running, offers)
        proposing = self.stopwatch.lap()
        verdicts = self._overlap.verify(batch.rows, batch.run_ahead)
        timing = Timing(proposing, verifying=self.stopwatch.lap())
        for sequence, verdict in verdicts.items():
            sequence.commit(verdict)
        self._overlap.start_proposals(running)
        self._observe(offers, batch, verdicts, timing)

    def rest(self) -> None:
        self._overlap.drop()
        self.stopwatch.interrupt()

    def _plan(self, running: list[Sequence], offers: dict[Sequence, Offer]) -> _Batch:
        plan, ran_ahead = self.planner.plan(list(offers.values())), self._overlap.running_ahead
        decisions = dict(zip(offers, plan.decisions, strict=True))
        rows = {s: Rows(1, offers[s].proposal, decision.verified) for s, decision in decisions.items()}
        if not ran_ahead:
            rows |= self._chunks([sequence for sequence in running if sequence.prefill_left], len(offers))
        # A sequence that is being steered may want its draft in the very next round.
        settled = all(sequence in offers and not sequence.sampler.step_by_step for sequence in running)
        return _Batch(rows, decisions, plan.stays_plain and settled, ran_ahead)

    def _chunks(self, prefilling: list[Sequence], decoding: int) -> dict[Sequence, Rows]:
        if not prefilling:
            return {}
        waiting = [Prefilling(sequence.prefill_left, sequence.context.length) for sequence in prefilling]
        most = prefilling[0].sampler.kernels.largest_chunk(max(each.length for each in waiting))
        sizes = self.chunker.share(waiting, decoding, self.planner.costs.step_seconds, most)
        return {sequence: Rows(size) for sequence, size in zip(prefilling, sizes, strict=True) if size}

    def _observe(
        self, offers: dict[Sequence, Offer], batch: _Batch, verdicts: dict[Sequence, Verdict], timing: Timing
    ) -> None:
        outcomes = {s: Outcome(offers[s], batch.decisions[s], verdicts[s].tokens) for s in offers if not s.error}
        for sequence, outcome in outcomes.items():
            sequence.writer.record(outcome, sum(seconds or 0 for seconds in timing))
        if chunks := [(rows.fed, s.context.length) for s, rows in batch.rows.items() if s not in offers]:
            decoding = self.planner.costs.seconds(sum(1 + d.verified for d in batch.decisions.values()), len(offers))
            self.chunker.observe(chunks, timing.verifying or 0, decoding)
        # The first and the last of the steps that run ahead do more and less than one pass's work.
        if len(outcomes) < len(batch.rows) or batch.ran_ahead != batch.run_ahead:
            timing = timing._replace(verifying=None)
        self.planner.observe(list(outcomes.values()), timing)
