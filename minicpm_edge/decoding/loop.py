"""The one loop that serves every request. It is reference.py's round, for a batch and with a planner.

Plain decoding is a round with nothing proposed, and a chunk of a prompt is one more part of the same pass.
"""

from collections.abc import Callable
from time import perf_counter

from minicpm_edge.decoding.drafting.drafter import Drafter
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Plan, StepTiming
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.decoding.verifier import Verifier


class Loop:
    def __init__(
        self,
        planner: Planner,
        drafter: Drafter | None = None,
        verifier: Verifier | None = None,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        """A simulation passes its own drafter, verifier and clock."""
        self.planner, self._drafter, self._verifier = planner, drafter or Drafter(planner), verifier or Verifier()
        self._clock = clock
        self._lap_began: float | None = None

    def step(self, running: list[Sequence]) -> None:
        """One round for every running sequence, in one pass of the target."""
        batch, ran_ahead = self._verifier.next_batch(running), self._verifier.running_ahead
        offers = self._drafter.propose(batch, too_late=ran_ahead)
        plan = self.planner.plan(offers, {sequence: sequence.prefilling for sequence in batch if sequence.prefill_left})
        proposing = self._lap()
        verdicts = self._verifier.verify(plan)
        timing = StepTiming(proposing, verifying=self._lap(), is_one_pass=ran_ahead == self._verifier.running_ahead)
        for sequence, verdict in verdicts.items():
            sequence.commit(verdict)
        # The device runs the next draft while the host learns from this round.
        self._drafter.start(running, too_late=self._verifier.running_ahead)
        self._observe(plan, verdicts, timing)

    def interrupt(self) -> None:
        """Call this when the thread has done other work since the last step, so that its time is not counted."""
        self._lap_began = None

    def stop(self) -> None:
        """Drop the work that was started for the next step."""
        self._drafter.stop()
        self._verifier.stop()
        self.interrupt()

    def _lap(self) -> float | None:
        """The seconds since the last lap, or None if the loop was interrupted in between."""
        began, self._lap_began = self._lap_began, (now := self._clock())
        return None if began is None else now - began

    def _observe(self, plan: Plan[Sequence], verdicts: dict[Sequence, Verdict], timing: StepTiming) -> None:
        written = {sequence: verdicts[sequence].tokens for sequence in plan.decisions if not sequence.error}
        for sequence, tokens in written.items():
            sequence.writer.record(plan.decisions[sequence], tokens, timing.seconds)
        self.planner.observe(plan, written, timing)
