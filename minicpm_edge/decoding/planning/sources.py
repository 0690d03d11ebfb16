"""Where the next proposals should come from. The draft costs time, so this is decided before it runs."""

from minicpm_edge.decoding.planning.costs import Costs
from minicpm_edge.decoding.planning.selection import (
    alternatives,
    best_rate,
    most_profitable,
    shape_of,
    survival_of,
)
from minicpm_edge.decoding.planning.values import Offer
from minicpm_edge.events import Source

# Speculation must promise this much more than plain batching, because plain steps also gain from running ahead.
_MARGIN = 1.03
# Until plain batching has been timed, it is favoured more. Otherwise too high an estimate of its cost would never be
# corrected.
_MARGIN_UNTIMED = 1.4


def lone_rate(offer: Offer) -> float:
    """The tokens that a single sequence usually writes in the time of a plain step."""
    return offer.speculation.backoff.rate if offer.can_draft else 1.0


def _without_speculation(offer: Offer) -> Source:
    """A grammar's tokens are often certain, so they are offered even when the draft and prompt lookup are not."""
    return "grammar" if offer.proposal.source == "grammar" else "none"


def source_alone(offer: Offer, costs: Costs) -> Source:
    """Takes the free proposal if it promises more than the usual rate, and otherwise the draft if it is not paused."""
    if offer.proposal.tokens:
        options = alternatives(costs.prices(1, shape_of([offer])), 1, survival_of(offer))
        best = most_profitable(options, lone_rate(offer))
        if best.verified and best.profit(lone_rate(offer)) > 0:
            return offer.proposal.source
    drafts = offer.can_draft and offer.tokens_left > 1 and not offer.speculation.backoff.pause
    return "draft" if drafts else _without_speculation(offer)


def sources_in_a_batch(offers: list[Offer], costs: Costs) -> list[Source]:
    """Drafts for no sequence, for the more promising half or for all, whichever is expected to write the fastest."""
    shape = shape_of(offers)
    prices = costs.prices(len(offers), shape)
    free, drafted = [survival_of(offer) for offer in offers], [offer.speculation.survival for offer in offers]
    able = [
        index
        for index, offer in enumerate(offers)
        if offer.can_draft and offer.tokens_left > 1 and sum(free[index]) < sum(drafted[index])
    ]
    able.sort(key=lambda index: -sum(drafted[index]))

    def rate_with(count: int) -> float:
        each = (drafted[index] if index in able[:count] else free[index] for index in range(len(offers)))
        survival = sorted((chance for own in each for chance in own), reverse=True)
        return best_rate(alternatives(prices, len(offers), survival), costs.draft(shape.length, count))

    rate, count = max((rate_with(count), count) for count in {0, (len(able) + 1) // 2, len(able)})
    margin = _MARGIN if costs.has_timed(len(offers)) else _MARGIN_UNTIMED
    if rate < margin * len(offers) / prices[0][1]:
        return [_without_speculation(offer) for offer in offers]
    return ["draft" if index in able[:count] else offer.proposal.source for index, offer in enumerate(offers)]
