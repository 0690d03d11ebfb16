"""Which draft tokens of which sequences are worth a row of the target's pass. Values in, decisions out."""

import copy
from collections import Counter
from collections.abc import Hashable
from itertools import accumulate, zip_longest
from operator import mul

from minicpm_edge.decoding.planning.costs import Costs, PassShape
from minicpm_edge.decoding.planning.selection import (
    alternatives,
    best_rate,
    most_profitable,
    shape_of,
    survival_of,
    unbiased_length,
)
from minicpm_edge.decoding.planning.sources import lone_rate, source_alone, sources_in_a_batch
from minicpm_edge.decoding.planning.values import PRIOR_SURVIVAL, Decision, Offer, Outcome, Plan, Speculation, Timing
from minicpm_edge.events import Source

_MAX_SETTINGS = 16
# How fast a sequence's expected survival follows its drafts, and how fast it recovers while it has none.
_FOLLOWING, _RECOVERY = 0.2, 0.01


def _drafts(offers: list[Offer]) -> int:
    return sum(offer.proposal.source == "draft" and bool(offer.proposal.tokens) for offer in offers)


def _why_plain(offer: Offer, sequences: int) -> str:
    if not offer.scheduled:
        return "a plain step"
    if offer.proposal.source != "none":
        return "nothing to propose in time"
    if sequences > 1:
        return f"plain batching of {sequences} is faster"
    if offer.can_draft and offer.speculation.backoff.pause:
        return f"the draft backs off for {offer.speculation.backoff.pause}"
    return "nothing to propose"


class Planner:
    """What it learns lasts as long as it does: the machine's costs, and how well each kind of request speculates."""

    def __init__(self, costs: Costs | None = None) -> None:
        self.costs = costs or Costs()
        self._latest: dict[Hashable, Speculation] = {}  # by settings, the least recent first

    def begin(self, settings: Hashable) -> Speculation:
        """A new sequence starts from what was learned of the last one with equal settings."""
        speculation = self._latest[settings] = copy.deepcopy(self._latest.pop(settings, Speculation()))
        if len(self._latest) > _MAX_SETTINGS:
            del self._latest[next(iter(self._latest))]
        speculation.backoff.begin_reply()
        speculation.survival = [
            (own + prior) / 2 for own, prior in zip(speculation.survival, PRIOR_SURVIVAL, strict=True)
        ]
        return speculation

    def choose_sources(self, offers: list[Offer]) -> list[Source]:
        """Each offer holds the proposal that is there for free."""
        chosen: list[Source] = ["none"] * len(offers)
        if any(offer.scheduled for offer in offers):
            chosen = sources_in_a_batch(offers, self.costs) if offers[1:] else [source_alone(offers[0], self.costs)]
        return [
            "draft" if offer.can_draft and not offer.scheduled else source
            for offer, source in zip(offers, chosen, strict=True)
        ]

    def plan(self, offers: list[Offer]) -> Plan:
        verified: dict[int, tuple[int, str]] = {}
        for index, offer in enumerate(offers):
            if not offer.proposal.tokens:
                verified[index] = 0, _why_plain(offer, len(offers))
            elif not offer.scheduled:
                verified[index] = len(offer.proposal.tokens), "the schedule is fixed"
            elif offer.proposal.probabilities is not None:
                verified[index] = self._under_rejection(offer, offers), "up to the first that would not pay"
        if competing := [index for index in range(len(offers)) if index not in verified]:
            rows = len(offers) + sum(count for count, _ in verified.values())
            verified |= self._share_rows(offers, competing, rows)
        decisions = [
            Decision(*verified[index], offer.speculation.calibration.chances(offer.proposal))
            for index, offer in enumerate(offers)
        ]
        return Plan(decisions, all(self._stays_plain(offer, len(offers)) for offer in offers))

    def _under_rejection(self, offer: Offer, offers: list[Offer]) -> int:
        shape = shape_of(offers)
        rate = len(offers) / self.costs.round(len(offers), shape) if offers[1:] else lone_rate(offer)
        return unbiased_length(survival_of(offer), self.costs, shape, rate)

    def _share_rows(self, offers: list[Offer], competing: list[int], rows: int) -> dict[int, tuple[int, str]]:
        """The likeliest tokens of all get the further rows, for as long as those pay for their time."""
        shape = shape_of(offers)
        ranked = sorted((-chance, index) for index in competing for chance in survival_of(offers[index]))
        options = alternatives(self.costs.prices(rows, shape), len(offers), [-chance for chance, _ in ranked])
        # In a batch one round is much like the next, so time is worth what this round can make of it.
        rate = (
            best_rate(options, self.costs.draft(shape.length, _drafts(offers))) if offers[1:] else lone_rate(offers[0])
        )
        best = most_profitable(options, rate)
        counts = Counter(index for _, index in ranked[: best.verified])
        reason = f"expects {best.tokens:.1f} tokens for {best.cost:.1f} steps"
        return {index: (counts[index], reason) for index in competing}

    @staticmethod
    def _stays_plain(offer: Offer, sequences: int) -> bool:
        about_to_draft = sequences == 1 and offer.can_draft and offer.speculation.backoff.pause <= 1
        return offer.proposal.source == "none" and offer.tokens_left > 1 and not about_to_draft

    def observe(self, outcomes: list[Outcome], timing: Timing) -> None:
        offers = [outcome.offer for outcome in outcomes]
        if not any(offer.scheduled for offer in offers):
            return
        shape, rows = shape_of(offers), sum(1 + outcome.decision.verified for outcome in outcomes)
        drafts = _drafts(offers)
        if drafts and timing.proposing is not None:
            self.costs.observe_draft(shape.length, drafts, timing.proposing)
        if drafts and timing.verifying is not None:
            self.costs.observe_pass(rows, shape, timing.verifying)
        elif timing.proposing is not None and timing.verifying is not None:
            self.costs.observe_pass(rows, shape, timing.proposing + timing.verifying)
        for outcome in outcomes:
            if outcome.offer.scheduled:
                self._learn(outcome, shape)

    def _learn(self, outcome: Outcome, shape: PassShape) -> None:
        offer, decision, tokens = outcome
        speculation, proposal = offer.speculation, offer.proposal
        # A lookup that was passed over is still judged by what the target wrote.
        speculation.calibration.learn(offer.free, tokens)
        if not _drafts([offer]):
            speculation.backoff.undrafted(len(tokens))
            recovered = map(max, speculation.survival, PRIOR_SURVIVAL)
            speculation.survival = _towards(speculation.survival, list(recovered), _RECOVERY)
            return
        speculation.calibration.learn(proposal, tokens)
        speculation.survival = _towards(speculation.survival, list(accumulate(decision.chances, mul)), _FOLLOWING)
        if shape.sequences == 1:
            cost = self.costs.round(1 + decision.verified, shape, drafts=1)
            speculation.backoff.drafted(len(tokens), cost, promising=proposal.tokens[0] == tokens[0])
            if self.costs.plain_step_is_stale:
                speculation.backoff.rest()


def _towards(old: list[float], new: list[float], share: float) -> list[float]:
    return [own + share * (other - own) for own, other in zip_longest(old, new[: len(old)], fillvalue=0.0)]
