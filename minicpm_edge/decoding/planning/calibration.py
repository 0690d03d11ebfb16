"""Turns a source's confidence into the probability of being right, by how often that source has been right."""

from minicpm_edge.decoding.proposal import Proposal, sigmoid
from minicpm_edge.events import Source

# The initial variance of each bias. A draft's confidence may be far off, while lookups behave alike for all models.
_PRIOR_VARIANCE: dict[Source, float] = {"none": 0, "draft": 3.0, "lookup": 0.4, "grammar": 0.4}
# The variance grows by this in each round, so that a bias can follow a change of subject.
_DRIFT = 0.001


class Calibration:
    """One bias for each source, added to its log odds.

    It is a Bayesian logistic regression, with one Newton step per round.
    """

    def __init__(self) -> None:
        self._biases = {source: (0.0, variance) for source, variance in _PRIOR_VARIANCE.items()}

    def chances(self, proposal: Proposal) -> list[float]:
        bias, _ = self._biases[proposal.source]
        return [sigmoid(confidence + bias) for confidence in proposal.confidences]

    def learn(self, proposal: Proposal, written: list[int]) -> None:
        if outcomes := proposal.outcomes(written):
            expected = self.chances(proposal)[: len(outcomes)]
            bias, variance = self._biases[proposal.source]
            variance = 1 / (1 / (variance + _DRIFT) + sum(chance * (1 - chance) for chance in expected))
            self._biases[proposal.source] = bias + variance * (outcomes.count(True) - sum(expected)), variance
