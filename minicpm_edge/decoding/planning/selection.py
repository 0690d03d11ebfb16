"""The arithmetic of a plan: what each number of guesses is expected to yield, and what it costs."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from minicpm_edge.decoding.planning.costs import Costs, PassShape
from minicpm_edge.decoding.planning.guesses import MAX_TREE, Guesses
from minicpm_edge.decoding.planning.outlook import Outlook

# A copy must beat the average round by this many tokens: text that repeats is easy for the draft too.
COPY_MARGIN = 1.0


def survival_of(outlook: Outlook, guesses: Guesses) -> list[float]:
    """Each guess's chance of being right along with its whole path, and of still being wanted."""
    shared = outlook.experience.calibrations
    survival = (outlook.copy_calibration if guesses.source == "copy" else shared[guesses.source]).survival(guesses)
    if outlook.tokens_left > len(survival):
        return survival
    return [own * (depth < outlook.tokens_left) for own, depth in zip(survival, guesses.depths(), strict=True)]


def best_chain(tree: Guesses, likeliest_first: Sequence[int]) -> list[int]:
    """The path that takes the likeliest child at each step."""
    path = [-1]
    for guess in likeliest_first:
        if tree.parents[guess] == path[-1]:
            path.append(guess)
    return path[1:]


def least_worth(prices: Sequence[Sequence[tuple[int, float]]], rate: float) -> list[float]:
    """For each guess of a lone tree, the survival below which neither it nor any later one pays for its row."""
    worth = [math.inf] * MAX_TREE
    for layout in prices:
        for at, (rows, cost) in enumerate(layout):
            if wider := [(more - cost) / (width - rows) for width, more in layout[at + 1 :] if width <= MAX_TREE + 1]:
                worth[rows - 1] = min(worth[rows - 1], rate * min(wider))
    # The first guess is always wanted, to see whether the draft is right. Between two widths, rows are free.
    return [0.0, *(0.0 if own == math.inf else own for own in worth[1:])]


class Alternatives:
    """The passes that could be made of `rows` certain rows and the first of these guesses.

    The device is idle while they are weighed, and for so few numbers, lists are quicker than arrays.
    """

    def __init__(self, costs: Costs, rows: int, survival: Sequence[float], shape: PassShape) -> None:
        yields = list(accumulate(survival, initial=float(shape.segments)))
        prices = costs.prices(rows, shape)
        self._passes = [
            (width - rows, yields[width - rows], cost) for width, cost in prices if width - rows < len(yields)
        ]

    def best(self, rate: float) -> tuple[int, float]:
        """The number of guesses whose tokens most exceed what their time yields at `rate`, and by how much.

        Choosing so in every round gives the most tokens a second over a whole reply.
        """
        surplus, fewer = max((tokens - rate * cost, -count) for count, tokens, cost in self._passes)
        return -fewer, surplus

    def best_rate(self, draft_cost: float) -> float:
        return max(tokens / (cost + draft_cost) for _, tokens, cost in self._passes)


def unbiased_length(survival: Sequence[float], costs: Costs, shape: PassShape, rate: float) -> int:
    """Stop at the first token below a threshold that no token had a say in.

    A confidence depends on the token before it, so under rejection sampling, picking the best length
    after seeing them all would bias the text.
    """
    # Its share of a pass in which every request has as many rows.
    passes = (
        costs.passes(shape.segments * np.arange(1, len(survival) + 2), shape, hopeful=True) / shape.segments
    ).tolist()
    for index, chance in enumerate(survival):
        cheapest_row = min((passes[end] - passes[index]) / (end - index) for end in range(index + 1, len(passes)))
        if not chance or chance < rate * cheapest_row:
            return index
    return len(survival)
