"""One pass of the draft serves all the sequences that want a proposal from it."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from minicpm_edge.decoding.drafting.chain import start_chains
from minicpm_edge.decoding.drafting.lattice import read_lattice, start_lattices
from minicpm_edge.decoding.passes import draft_segments
from minicpm_edge.decoding.proposal import Proposal
from minicpm_edge.decoding.sequence import Sequence

# The draft attends to this many rows of context, so that its cost stays flat as a chat grows.
WINDOW = 4096
# For each sequence, a function that waits for its proposal.
PendingProposals = dict[Sequence, Callable[[], Proposal]]


def start_draft(sequences: list[Sequence]) -> PendingProposals:
    if not sequences:
        return {}
    draft = sequences[0].context.draft
    assert draft
    # A fixed schedule is the reference's algorithm, and rejection sampling needs the draft's whole distribution.
    exact = [sequence for sequence in sequences if sequence.schedule == "fixed" or sequence.sampler.rejection]
    quick = [sequence for sequence in sequences if sequence not in exact]
    segments = draft_segments([s.context for s in quick + exact], [WINDOW] * len(quick) + [None] * len(exact))
    hidden = draft([sequence.anchor for sequence in quick + exact], segments)
    of_quick, of_exact = mx.split(hidden, [len(quick) * draft.config.block_size]) if quick and exact else [hidden] * 2
    proposals: PendingProposals = {}
    if quick:
        lattices = start_lattices(draft, of_quick, quick)
        for index, sequence in enumerate(quick):
            proposals[sequence] = partial(read_lattice, lattices, index, sequence.sampler.grammar_state)
    if exact:
        for sequence, chain in zip(exact, start_chains(draft, of_exact, exact), strict=True):
            proposals[sequence] = chain.read
    return proposals
