"""Gets each decoding sequence a proposal, from the source that the planner chooses for it."""

from collections.abc import Callable

from minicpm_edge.decoding.drafting.draft import PendingProposals, start_draft
from minicpm_edge.decoding.drafting.jump_forward import jump_forward
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Offer
from minicpm_edge.decoding.proposal import NOTHING, Proposal
from minicpm_edge.decoding.sequence import Sequence


def _free_offer(sequence: Sequence) -> Offer:
    """An offer whose proposal needs no model. It comes from the grammar if there is one, or else from prompt lookup."""
    sampler, proposal = sequence.sampler, NOTHING
    if sequence.lookup and sequence.whitespace and sampler.grammar_state:
        proposal = jump_forward(sampler.grammar_state, sequence.lookup, sequence.whitespace)
    elif sequence.lookup and not sampler.step_by_step:
        proposal = sequence.lookup.propose()
    length, tokens_left = sequence.context.length, sequence.writer.tokens_left
    can_draft = sequence.context.drafting and not sampler.step_by_step
    return Offer(sequence.speculation, length, tokens_left, sequence.schedule, can_draft, proposal, free=proposal)


class Drafter:
    """`start` sets the draft running for the next round, and `propose` waits for it.

    It is `too_late` to propose when the round's pass is already running. The proposals are then empty.
    """

    def __init__(self, planner: Planner, start: Callable[[list[Sequence]], PendingProposals] = start_draft) -> None:
        self._planner, self._start_draft = planner, start
        self._offers: dict[Sequence, Offer] = {}
        self._drafts: PendingProposals = {}
        self._too_late = False

    def start(self, sequences: list[Sequence], too_late: bool) -> None:
        self._drafts = self._start_draft(self._choose_sources(sequences, too_late))

    def propose(self, sequences: list[Sequence], too_late: bool) -> dict[Sequence, Offer]:
        decoding = [sequence for sequence in sequences if sequence.decoding]
        if too_late != self._too_late or any(sequence not in self._offers for sequence in decoding):
            # The batch has changed since the last step started its draft.
            self._drafts = self._start_draft(self._choose_sources(decoding, too_late))
        offers = {sequence: self._offers[sequence] for sequence in decoding}
        for sequence in decoding:
            if wait_for_draft := self._drafts.get(sequence):
                offers[sequence] = offers[sequence]._replace(proposal=wait_for_draft())
        return offers

    def stop(self) -> None:
        self._offers, self._drafts = {}, {}

    def _choose_sources(self, sequences: list[Sequence], too_late: bool) -> list[Sequence]:
        """Prepares each sequence's offer, and returns the sequences for which the draft should run."""
        free = {sequence: _free_offer(sequence) for sequence in sequences if sequence.decoding}
        self._offers, self._too_late = {}, too_late
        for (sequence, offer), source in zip(free.items(), self._planner.choose_sources([*free.values()]), strict=True):
            takes_free = source == offer.free.source and not too_late
            self._offers[sequence] = offer if takes_free else offer._replace(proposal=Proposal(source))
        return [] if too_late else [s for s, offer in self._offers.items() if offer.proposal.source == "draft"]
