"""Gets each sequence a proposal, from the source that the planner chooses."""

from collections.abc import Callable
from functools import partial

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


def _in_place_of(offer: Offer, read: Callable[[], Proposal]) -> Offer:
    return offer._replace(proposal=read())


def start_proposals(
    sequences: list[Sequence], planner: Planner, start_draft: StartDraft, too_late: bool
) -> dict[Sequence, Callable[[], Offer]]:
    """For each sequence, a function that waits for its offer. It is `too_late` when the pass is already running."""
    offers = {sequence: _free_offer(sequence) for sequence in sequences}
    sources = dict(zip(sequences, planner.choose_sources(list(offers.values())), strict=True))
    drafting = [sequence for sequence in sequences if sources[sequence] == "draft"]
    drafts = start_draft(drafting) if drafting and not too_late else {}
    started: dict[Sequence, Callable[[], Offer]] = {}
    for sequence, offer in offers.items():
        source = sources[sequence]
        chosen = offer.proposal if source == offer.proposal.source and not too_late else Proposal(source)
        read = drafts.get(sequence, partial(lambda proposal: proposal, chosen))
        started[sequence] = partial(_in_place_of, offer._replace(free=offer.proposal), read)
    return started
