"""What a pass costs on this machine, by rows and by context length, learned from the rounds that run.

A Kalman filter over log seconds. Widths share a level that drifts, so that throttling seen at one width
moves all of them, and neighbouring widths inform each other, so that few need to be tried.
"""

import math

import numpy as np

# The rows that a pass may have. Past 8, costs rise in steps, and only the top of a step is worth taking.
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
_DRAFT = len(WIDTHS)
_SLOTS = _DRAFT + 1

# A first guess in plain steps, for each width and then the draft, and the doubt about each step up.
_PRIOR = (1, 1.1, 1.2, 1.27, 1.33, 1.38, 1.42, 1.45, 2.0, 2.2, 3.2, 3.5, 0.3)
_STEP_DOUBT = (0, 0.25, 0.12, 0.12, 0.1, 0.08, 0.08, 0.08, 0.2, 0.12, 0.2, 0.12)
_NOISE, _LEVEL_DRIFT, _SHAPE_DRIFT = 0.1, 0.02, 0.003
# A width looks this much cheaper until it has been timed, or a wrong guess would never be put right.
_OPTIMISM = 0.15
_VISIT_DECAY = 0.998


def _prior_at_start() -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of each slot's log seconds with no context. Their common level is unknown."""
    covariance = np.diag([0] * _DRAFT + [0.6**2])
    walked = np.cumsum(np.square(_STEP_DOUBT))
    covariance[:_DRAFT, :_DRAFT] = np.minimum.outer(walked, walked)
    return np.log(_PRIOR), covariance + 100


def _prior_by_depth() -> tuple[np.ndarray, np.ndarray]:
    """The same for how fast each rises with the context: faster with more rows, and each a little in its own way."""
    rows = np.log(WIDTHS)
    covariance = np.diag([0.1**2] * _DRAFT + [0.3**2])
    covariance[:_DRAFT, :_DRAFT] += 0.3**2 + 0.15**2 * np.outer(rows, rows)
    return np.append(0.3 + 0.15 * rows, 0.1), covariance


class Costs:
    def __init__(self) -> None:
        (start, start_doubt), (rise, rise_doubt) = _prior_at_start(), _prior_by_depth()
        apart = np.zeros((_SLOTS, _SLOTS))
        self._state = np.concatenate([start, rise])
        self._covariance = np.block([[start_doubt, apart], [apart, rise_doubt]])
        self._drift = _SHAPE_DRIFT**2 * np.eye(2 * _SLOTS)
        self._drift[:_SLOTS, :_SLOTS] += _LEVEL_DRIFT**2
        self._at_start, self._by_depth = np.split(np.eye(2 * _SLOTS), 2)
        self._visits = np.zeros(_SLOTS)
        self._warm: set[int] = set()

    def _design(self, length: int) -> np.ndarray:
        design: np.ndarray = self._at_start + math.log1p(length / 8192) * self._by_depth
        return design

    def in_steps(self, length: int) -> tuple[np.ndarray, float]:
        """The cost of a pass of each width, and of the draft, as multiples of a plain step."""
        logs = self._design(length) @ self._state
        costs = np.exp(logs - logs[0])
        return costs[:_DRAFT], float(costs[_DRAFT])

    def optimism(self) -> np.ndarray:
        """A factor for each width, below 1 for those that have seldom been timed."""
        factors: np.ndarray = 1 - _OPTIMISM / (1 + self._visits[:_DRAFT])
        return factors

    @property
    def plain_step_is_stale(self) -> bool:
        """Whether other rounds have run for a while with no plain step to compare them with."""
        return bool(self._visits[0] < 0.5 and self._visits[1:_DRAFT].sum() > 4)

    def observe_pass(self, rows: int, length: int, seconds: float) -> None:
        if rows in WIDTHS:
            self._visits *= _VISIT_DECAY
            self._covariance += self._drift
            self._observe(WIDTHS.index(rows), length, seconds)

    def observe_draft(self, length: int, seconds: float) -> None:
        self._observe(_DRAFT, length, seconds)

    def _observe(self, slot: int, length: int, seconds: float) -> None:
        if slot not in self._warm:
            # The first run of a shape also compiles its kernels.
            self._warm.add(slot)
            return
        self._visits[slot] += 1
        design = self._design(length)[slot]
        shared = self._covariance @ design
        variance = design @ shared + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - design @ self._state
        # One stall, such as a laptop's sleep, says little about the next round.
        bound = 2.5 * math.sqrt(variance)
        self._state += shared * max(-bound, min(bound, surprise)) / variance
        self._covariance -= np.outer(shared, shared) / variance
