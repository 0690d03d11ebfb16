"""All that the loop asks of the models. The replay puts a simulated runner in place of this one."""

from collections.abc import Callable
from typing import Protocol

from minicpm_edge.decoding.drafting.draft import start_draft
from minicpm_edge.decoding.proposal import Proposal
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.decoding.verifier import Rows, start_pass


class RunningPass(Protocol):
    def continues(self, sequence: Sequence) -> bool: ...

    def finish(
        self, sequences: list[Sequence], run_ahead: bool
    ) -> tuple[dict[Sequence, Verdict], "RunningPass | None"]: ...


class ModelRunner:
    """Both methods set the device to work and return at once."""

    def start_draft(self, sequences: list[Sequence]) -> dict[Sequence, Callable[[], Proposal]]:
        return start_draft(sequences)

    def start_pass(self, batch: dict[Sequence, Rows]) -> RunningPass:
        return start_pass(batch)
