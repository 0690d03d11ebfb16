"""Decides which proposed tokens are worth a row of the target's pass. It works on plain values, with no model."""

import copy
from collections import Counter
from collections.abc import Hashable, Mapping

from minicpm_edge.decoding.planning.chunked_prefill import Chunk, Chunker, Decoding, Prefilling
from minicpm_edge.decoding.planning.costs import Costs, PassShape
from minicpm_edge.decoding.planning.learning import learn_costs, learn_from_round
from minicpm_edge.decoding.planning.selection import (
    alternatives,
    best_rate,
    count_drafts,
    most_profitable,
    shape_of,
    survival_of,
    unbiased_length,
)
from minicpm_edge.decoding.planning.sources import lone_rate, source_alone, sources_in_a_batch
from minicpm_edge.decoding.planning.values import PRIOR_SURVIVAL, Decision, Key, Offer, Plan, Speculation, StepTiming
from minicpm_edge.events import Source

_MAX_SETTINGS = 16


def _why_plain(offer: Offer, sequences: int) -> str:
    if not offer.is_auto:
        return "a plain step"
    if offer.proposal.source != "none":
        return "nothing to propose in time"
    if sequences > 1:
        return f"plain batching of {sequences} is faster"
    if offer.can_draft and offer.speculation.backoff.pause:
        return f"the draft backs off for {offer.speculation.backoff.pause}"
    return "nothing to propose"


class Planner:
    """As it runs, it learns the machine's costs, and how well each kind of request speculates."""

    def __init__(
        self, costs: Costs | None = None, chunker: Chunker | None = None, prior: Speculation | None = None
    ) -> None:
        self.costs, self.chunker, self._prior = costs or Costs(), chunker or Chunker(), prior or Speculation()
        self._latest: dict[Hashable, Speculation] = {}  # by settings, the least recent first

    def begin(self, settings: Hashable) -> Speculation:
        """A new sequence starts with what was learned about the last one that had the same settings."""
        speculation = self._latest[settings] = copy.deepcopy(self._latest.pop(settings, self._prior))
        if len(self._latest) > _MAX_SETTINGS:
            del self._latest[next(iter(self._latest))]
        speculation.backoff.begin_reply()
        speculation.survival = [
            (own + prior) / 2 for own, prior in zip(speculation.survival, PRIOR_SURVIVAL, strict=True)
        ]
        return speculation

    def choose_sources(self, offers: list[Offer]) -> list[Source]:
        """Where each sequence's next proposal should come from. So far, each offer holds only its free proposal."""
        chosen: list[Source] = ["none"] * len(offers)
        if any(offer.is_auto for offer in offers):
            chosen = sources_in_a_batch(offers, self.costs) if offers[1:] else [source_alone(offers[0], self.costs)]
        return [
            "draft" if offer.can_draft and not offer.is_auto else source
            for offer, source in zip(offers, chosen, strict=True)
        ]

    def plan(self, offers: Mapping[Key, Offer], prompts: Mapping[Key, Prefilling]) -> Plan[Key]:
        decisions = dict(zip(offers, self.decide([*offers.values()]), strict=True))
        sizes = self.chunker.share([*prompts.values()], self._decoding(decisions)) if prompts else []
        chunks = {key: Chunk(rows, prompts[key].length) for key, rows in zip(prompts, sizes, strict=True) if rows}
        stays_plain = bool(offers) and not prompts and all(self.stays_plain(o, len(offers)) for o in offers.values())
        return Plan(decisions, chunks, stays_plain)

    def _decoding(self, decisions: Mapping[Key, Decision]) -> Decoding:
        rows = sum(1 + decision.verified for decision in decisions.values())
        steps = self.costs.round(rows, PassShape(0, len(decisions))) if rows > 1 else 1
        return Decoding(len(decisions), rows, steps, self.costs.step_seconds)

    def decide(self, offers: list[Offer]) -> list[Decision]:
        """How many tokens of each proposal to verify."""
        verified: dict[int, tuple[int, str]] = {}
        for index, offer in enumerate(offers):
            if not offer.proposal.tokens:
                verified[index] = 0, _why_plain(offer, len(offers))
            elif not offer.is_auto:
                verified[index] = len(offer.proposal.tokens), "the schedule is fixed"
            elif offer.proposal.probabilities is not None:
                verified[index] = self._under_rejection(offer, offers), "up to the first that would not pay"
        if competing := [index for index in range(len(offers)) if index not in verified]:
            rows = len(offers) + sum(count for count, _ in verified.values())
            verified |= self._share_rows(offers, competing, rows)
        return [
            Decision(offer, *verified[index], offer.speculation.calibration.chances(offer.proposal))
            for index, offer in enumerate(offers)
        ]

    def _under_rejection(self, offer: Offer, offers: list[Offer]) -> int:
        shape = shape_of(offers)
        rate = len(offers) / self.costs.round(len(offers), shape) if offers[1:] else lone_rate(offer)
        return unbiased_length(survival_of(offer), self.costs, shape, rate)

    def _share_rows(self, offers: list[Offer], competing: list[int], rows: int) -> dict[int, tuple[int, str]]:
        """Gives rows to the likeliest tokens of all the proposals, for as long as a row pays for its time."""
        shape = shape_of(offers)
        ranked = sorted((-chance, index) for index in competing for chance in survival_of(offers[index]))
        options = alternatives(self.costs.prices(rows, shape), len(offers), [-chance for chance, _ in ranked])
        # In a batch, one round is much like the next, so this round's best rate stands for the usual rate.
        rate = (
            best_rate(options, self.costs.draft(shape.length, count_drafts(offers)))
            if offers[1:]
            else lone_rate(offers[0])
        )
        best = most_profitable(options, rate)
        counts = Counter(index for _, index in ranked[: best.verified])
        reason = f"expects {best.tokens:.1f} tokens for {best.cost:.1f} steps"
        return {index: (counts[index], reason) for index in competing}

    def stays_plain(self, offer: Offer, sequences: int) -> bool:
        """Whether a sequence takes a plain step now, and is expected to take another next."""
        about_to_draft = sequences == 1 and offer.can_draft and offer.speculation.backoff.pause <= 1
        return offer.proposal.source == "none" and offer.tokens_left > 1 and not about_to_draft

    def observe(self, plan: Plan[Key], written: Mapping[Key, list[int]], timing: StepTiming) -> None:
        """`written` has the round's tokens for each sequence that decoded without an error."""
        if plan.chunks:
            self.chunker.observe([*plan.chunks.values()], self._decoding(plan.decisions), timing.verifying or 0)
        elif timing.proposing is not None and timing.is_one_pass and not self.costs.step_seconds:
            self.chunker.observe([], self._decoding(plan.decisions), timing.seconds)
        decisions = [plan.decisions[key] for key in written]
        if not any(decision.offer.is_auto for decision in decisions):
            return
        if plan.chunks or len(written) < len(plan.decisions) or not timing.is_one_pass:
            timing = timing._replace(verifying=None)
        shape = shape_of([decision.offer for decision in decisions])
        learn_costs(self.costs, decisions, shape, timing)
        for decision, tokens in zip(decisions, written.values(), strict=True):
            if decision.offer.is_auto:
                learn_from_round(decision, tokens, self.costs, shape)
