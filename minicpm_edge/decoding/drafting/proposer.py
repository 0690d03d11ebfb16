"""Gets each sequence a proposal, from the source that the planner chooses."""

from collections.abc import Callable

from minicpm_edge.decoding.drafting.jump_forward import jump_forward
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Offer
from minicpm_edge.decoding.proposal import NOTHING, Proposal
from minicpm_edge.decoding.sequence import Sequence

StartDraft = Callable[[list[Sequence]], dict[Sequence, Callable[[], Proposal]]]


def _free_offer(sequence: Sequence) -> Offer:
    """With the proposal that needs no model: from the grammar if there is one, or else from prompt lookup."""
    sampler, proposal = sequence.sampler, NOTHING
    if sequence.lookup and sequence.whitespace and sampler.grammar_state:
        proposal = jump_forward(sampler.grammar_state, sequence.lookup, sequence.whitespace)
    elif sequence.lookup and not sampler.step_by_step:
        proposal = sequence.lookup.propose()
    tokens_left = sequence.writer.tokens_left
    can_draft = sequence.context.drafting and not sampler.step_by_step
    return Offer(sequence.speculation, sequence.context.length, tokens_left, sequence.scheduled, can_draft, proposal)


class Proposals:
    """Making one sets the draft running, and `offer` waits for it."""

    def __init__(self, sequences: list[Sequence], planner: Planner, start_draft: StartDraft, too_late: bool) -> None:
        """It is `too_late` when this round's pass is already running. A source then only says that it has more."""
        self.sequences, self._too_late = sequences, too_late
        self._free = {sequence: _free_offer(sequence) for sequence in sequences}
        self._sources = dict(zip(sequences, planner.choose_sources(list(self._free.values())), strict=True))
        drafting = [sequence for sequence in sequences if self._sources[sequence] == "draft"]
        self._drafts = start_draft(drafting) if drafting and not too_late else {}

    def offer(self, sequence: Sequence) -> Offer:
        free, source = self._free[sequence], self._sources[sequence]
        if sequence in self._drafts:
            proposal = self._drafts[sequence]()
        elif source == free.proposal.source and not self._too_late:
            proposal = free.proposal
        else:
            proposal = Proposal(source)
        return free._replace(proposal=proposal, free=free.proposal)
