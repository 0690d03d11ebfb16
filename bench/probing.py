"""The draft by itself, outside the loop."""

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.continuation import Continuation
from minicpm_edge.decoding.drafting.chain import Chain, start_chains
from minicpm_edge.decoding.drafting.lattice import Lattices, start_lattices
from minicpm_edge.decoding.passes import run_draft
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.decoding.sampling.sampler import Sampler


def _writing(context: Context, anchor: int, sampler: Sampler) -> list[Continuation]:
    return [Continuation(context, [], sampler, Planner().begin(None, "tree", True, 1), anchor=anchor)]


def draft_lattice(context: Context, anchor: int, sampler: Sampler, tuning: Tuning) -> Lattices:
    assert context.draft
    hidden = run_draft([context], [anchor], [tuning.window])
    return start_lattices(context.draft, hidden, _writing(context, anchor, sampler), tuning)


def draft_chain(context: Context, anchor: int, sampler: Sampler) -> Chain:
    assert context.draft
    return start_chains(context.draft, run_draft([context], [anchor], [None]), _writing(context, anchor, sampler))[0]
