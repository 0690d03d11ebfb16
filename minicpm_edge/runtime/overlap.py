"""Keeps the device busy while the host works, by starting the next round's work before it is asked for."""

from minicpm_edge.decoding.drafting.proposer import Proposals
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Offer
from minicpm_edge.decoding.runner import ModelRunner, RunningPass
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.decoding.verifier import Rows


class Overlap:
    """At most one of two things is in flight between steps: the next draft, or the next plain pass."""

    def __init__(self, planner: Planner, runner: ModelRunner) -> None:
        self._planner, self._runner = planner, runner
        self._proposals: Proposals | None = None
        self._pass: RunningPass | None = None

    @property
    def running_ahead(self) -> bool:
        return self._pass is not None

    def start_proposals(self, running: list[Sequence]) -> Proposals:
        decoding = [sequence for sequence in running if sequence.decoding]
        self._proposals = Proposals(decoding, self._planner, self._runner.start_draft, too_late=self.running_ahead)
        return self._proposals

    def propose(self, running: list[Sequence]) -> dict[Sequence, Offer]:
        """Wait for the offers of those that decode in this step. A pass that ran ahead takes no newcomers."""
        decoding = [sequence for sequence in running if sequence.decoding]
        if self._pass:
            if continued := [sequence for sequence in decoding if self._pass.continues(sequence)]:
                decoding = continued
            else:
                self.drop()
        started = self._proposals
        if not started or not set(decoding) <= set(started.sequences):
            started = self.start_proposals(decoding)
        return {sequence: started.offer(sequence) for sequence in decoding}

    def verify(self, batch: dict[Sequence, Rows], run_ahead: bool) -> dict[Sequence, Verdict]:
        if not batch:
            return {}
        running = self._pass or self._runner.start_pass(batch)
        verdicts, self._pass = running.finish(list(batch), run_ahead)
        return verdicts

    def drop(self) -> None:
        """Let go of whatever was started ahead."""
        self._proposals = self._pass = None
