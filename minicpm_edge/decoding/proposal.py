"""Draft tokens: a guess at what the target will write next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minicpm_edge.events import Source

MAX_PROPOSAL = 31
# The log odds given to a token that cannot be wrong. No confidence is higher.
CERTAIN = 8.0


@dataclass(frozen=True)
class Proposal:
    """An empty proposal that names a source missed this round. It stops the next pass from starting early."""

    source: Source = "none"
    tokens: Sequence[int] = ()
    confidences: Sequence[float] = ()  # the log odds that each token is right, if those before it are
    probabilities: Any = None  # [tokens, vocab]: the draft's whole distribution, for rejection sampling

    def outcomes(self, written: Sequence[int]) -> list[bool]:
        """Whether each token was right, up to the first that was not."""
        outcomes = [proposed == token for proposed, token in zip(self.tokens, written, strict=False)]
        return outcomes[: outcomes.index(False) + 1] if False in outcomes else outcomes


NOTHING = Proposal()


def sigmoid(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


def bounded(log_odds: float) -> float:
    # A damaged draft gives NaN, which must not reach what the planner has learned.
    return -CERTAIN if math.isnan(log_odds) else max(-CERTAIN, min(CERTAIN, log_odds))
