"""Where a round's guesses come from: the draft, the context, or nowhere."""

from dataclasses import dataclass

import mlx.core as mx

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.chain import Chain, start_chain
from minicpm_edge.decoding.drafting.copies import CopyIndex
from minicpm_edge.decoding.drafting.lattice import read_lattice, start_lattice
from minicpm_edge.decoding.drafting.tree import grow_tree
from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses, GuessSource
from minicpm_edge.decoding.planning.scheduler import Plan
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.decoding.sampling.sampler import GuessRows, Sampler


@dataclass(frozen=True)
class Proposal:
    anchor: int
    guesses: Guesses
    chain: Chain | None = None

    def take(self, plan: Plan) -> GuessRows:
        if self.chain:
            return self.chain.first(len(plan.chosen))
        row_of = {guess: row for row, guess in enumerate([-1, *plan.chosen])}
        tokens = [self.anchor] + [self.guesses.tokens[guess] for guess in plan.chosen]
        parents = [-1] + [row_of[self.guesses.parents[guess]] for guess in plan.chosen]
        return GuessRows(mx.array(tokens, mx.uint32), tuple(parents))


class Proposer:
    """`start` sets the draft running and `propose` waits for it, so that the host can work in between."""

    def __init__(self, context: Context, sampler: Sampler, tuning: Tuning, scheduled: bool, rejection: bool) -> None:
        self._context, self._sampler, self._tuning = context, sampler, tuning
        self._scheduled, self._rejection = scheduled, rejection
        self._index = CopyIndex(context.tokens) if scheduled and tuning.copies and not rejection else None
        self._anchor, self._copy = 0, NOTHING
        self._started: Guesses | Chain | list[mx.array] = NOTHING

    def follow(self, tokens: list[int]) -> Guesses:
        """Take note of new tokens, the last of them the anchor, and give the copy that would continue them."""
        self._anchor = tokens[-1]
        if self._index:
            self._index.extend(tokens)
            self._copy = self._index.guess()
        return self._copy

    def start(self, source: GuessSource) -> None:
        if source == "tree":
            self._started = start_lattice(self._context, self._anchor, self._sampler, self._tuning)
        elif source == "chain":
            self._started = start_chain(self._context, self._anchor, self._sampler, self._rejection)
        else:
            self._started = self._copy if source == "copy" else NOTHING

    def propose(self) -> Proposal:
        started = self._started
        if isinstance(started, Chain):
            return Proposal(self._anchor, started.read() if self._scheduled else started.unread(), started)
        if isinstance(started, list):
            started = grow_tree(read_lattice(started), self._tuning.branches)
        return Proposal(self._anchor, started)
