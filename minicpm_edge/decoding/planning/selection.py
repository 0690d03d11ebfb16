"""The arithmetic of a plan: what each number of guesses is expected to yield, and what it costs."""

from collections.abc import Sequence

import numpy as np

from minicpm_edge.decoding.planning.costs import Costs, PassShape, widths_between
from minicpm_edge.decoding.planning.guesses import Guesses
from minicpm_edge.decoding.planning.outlook import Outlook


def survival_of(outlook: Outlook, guesses: Guesses) -> np.ndarray:
    """Each guess's chance of being right along with its whole path, and of still being wanted."""
    shared = outlook.experience.calibrations
    survival = (outlook.copy_calibration if guesses.source == "copy" else shared[guesses.source]).survival(guesses)
    if outlook.tokens_left <= len(survival):
        survival[np.array(guesses.depths()) >= outlook.tokens_left] = 0
    return survival


def rank(survivals: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All requests' guesses, likeliest first: whose each is, its index there, and its survival."""
    pooled = np.concatenate(survivals)
    order = np.argsort(-pooled, kind="stable")
    owners = np.repeat(np.arange(len(survivals)), [len(own) for own in survivals])
    return owners[order], np.concatenate([np.arange(len(own)) for own in survivals])[order], pooled[order]


def best_chain(tree: Guesses, survival: np.ndarray) -> list[int]:
    """The path that takes the likeliest child at each step."""
    heirs: dict[int, int] = {}
    for guess in np.argsort(-survival, kind="stable").tolist():
        heirs.setdefault(tree.parents[guess], guess)
    path = [-1]
    while path[-1] in heirs:
        path.append(heirs[path[-1]])
    return path[1:]


class Alternatives:
    """The passes that could be made of `rows` certain rows and the first of these guesses."""

    def __init__(self, costs: Costs, rows: int, survival: np.ndarray, shape: PassShape) -> None:
        widths = widths_between(rows, rows + len(survival))
        self._counts = widths - rows
        self._yields = shape.segments + np.concatenate([[0], np.cumsum(survival)])[self._counts]
        self._costs = costs.passes(widths, shape, hopeful=True)

    def best(self, rate: float) -> tuple[int, float]:
        """The number of guesses whose tokens most exceed what their time yields at `rate`, and by how much.

        Choosing so in every round gives the most tokens a second over a whole reply.
        """
        surplus = self._yields - rate * self._costs
        best = int(surplus.argmax())
        return int(self._counts[best]), float(surplus[best])

    def best_rate(self, draft_cost: float) -> float:
        return float((self._yields / (self._costs + draft_cost)).max())


def unbiased_length(survival: np.ndarray, costs: Costs, shape: PassShape, rate: float) -> int:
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
