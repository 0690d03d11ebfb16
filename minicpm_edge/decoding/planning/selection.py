"""The arithmetic of a plan: what each number of draft tokens is expected to yield, and what it costs."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple

from minicpm_edge.decoding.planning.costs import Costs, PassShape
from minicpm_edge.decoding.planning.values import Offer


class Alternative(NamedTuple):
    """One pass that could be run."""

    verified: int  # draft tokens, of all sequences
    tokens: float  # expected
    cost: float  # in plain steps

    def profit(self, rate: float) -> float:
        """Its expected tokens, minus the tokens that the same time would give at the usual `rate` per plain step."""
        return self.tokens - rate * self.cost


def shape_of(offers: list[Offer]) -> PassShape:
    return PassShape(sum(offer.length for offer in offers) // len(offers), len(offers))


def count_drafts(offers: list[Offer]) -> int:
    return sum(offer.has_draft_tokens for offer in offers)


def survival_of(offer: Offer) -> list[float]:
    """Each token's chance of being accepted, which needs all those before it to be right too."""
    chances = offer.speculation.calibration.chances(offer.proposal)
    return list(accumulate(chances[: offer.tokens_left - 1], mul))


def alternatives(prices: list[tuple[int, float]], sequences: int, survival: list[float]) -> list[Alternative]:
    """One alternative for each width in `prices`.

    The narrowest has no draft tokens, and wider ones add them in the order of `survival`.
    """
    expected, least = list(accumulate(survival, initial=float(sequences))), prices[0][0]
    return [
        Alternative(rows - least, expected[rows - least], cost)
        for rows, cost in prices
        if rows - least <= len(survival)
    ]


def most_profitable(options: list[Alternative], rate: float) -> Alternative:
    """Choosing this in every round gives the most tokens per second over a whole reply."""
    return max(options, key=lambda option: option.profit(rate))


def best_rate(options: list[Alternative], draft_cost: float) -> float:
    return max(option.tokens / (option.cost + draft_cost) for option in options)


def unbiased_length(survival: list[float], costs: Costs, shape: PassShape, rate: float) -> int:
    """Stops at the first token whose survival is below a threshold. The threshold does not depend on any token.

    A confidence depends on the token before it. So under rejection sampling, choosing the best length after seeing all
    the confidences would bias the text.
    """
    # One sequence's share of the cost of a pass in which all sequences have the same number of rows.
    widths = tuple(shape.sequences * rows for rows in range(1, len(survival) + 2))
    shares = [cost / shape.sequences for cost in costs.passes(widths, shape, explore=True)]
    for index, chance in enumerate(survival):
        cheapest_row = min((shares[end] - shares[index]) / (end - index) for end in range(index + 1, len(shares)))
        if chance < rate * cheapest_row:
            return index
    return len(survival)
