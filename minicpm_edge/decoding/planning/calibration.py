"""From a source's confidence to the chance of being right, by how that source has been doing."""

from minicpm_edge.decoding.proposal import Proposal, sigmoid
from minicpm_edge.events import Source

# The variance of each bias at the start. A draft may be far off, while lookups behave alike for all models.
_PRIOR_VARIANCE: dict[Source, float] = {"none": 0, "draft": 3.0, "lookup": 0.4, "grammar": 0.4}
# It grows by this in each round, so that a bias follows a change of subject.
_DRIFT = 0.001


class Calibration:
    """One bias for each source, added to its log odds: Bayesian logistic regression, by a Newton step a round."""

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
