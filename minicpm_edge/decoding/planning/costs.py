"""Learns what a pass costs on this machine from the rounds that run. The width of a pass is its number of rows.

It is a Kalman filter over the log of the seconds, with one slot for each width and each number of drafts. All slots
share a drifting level, so throttling that is seen at one width moves them all. Neighbouring widths are correlated, so
few of them need to be tried.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

# The widths that the planner chooses from. Past 8 rows the cost rises in steps, so only the top of each step is worth
# taking.
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
# The numbers of sequences in a pass of the draft that have a slot of their own.
_DRAFTS = (1, 2, 4, 8)
_SLOTS = len(WIDTHS) + len(_DRAFTS)

# The prior cost of each width in plain steps, and the standard deviation of each step up. Then the same for drafts.
_PRIOR = np.array((1, 1.1, 1.2, 1.27, 1.33, 1.38, 1.42, 1.45, 2.0, 2.2, 3.2, 3.5, 5.0, 6.4))
_STEP_DEVIATION = (0, 0.25, 0.12, 0.12, 0.1, 0.08, 0.08, 0.08, 0.2, 0.12, 0.2, 0.12, 0.12, 0.1)
_DRAFT_PRIOR, _DRAFT_DEVIATION = (0.3, 0.5, 0.85, 1.55), (0.6, 0.2, 0.15, 0.15)
# The standard deviation of the slope of cost against width. If narrow passes prove costly, this raises the estimate for
# wide ones without trying them.
_SLOPE_DEVIATION = 0.5
# What each further sequence adds to a pass, in plain steps.
_SEQUENCE_PRIOR, _SEQUENCE_DEVIATION = 0.04, 0.04
_NOISE, _LEVEL_DRIFT, _SHAPE_DRIFT = 0.1, 0.02, 0.003
# A width looks this much cheaper until it has been timed. Otherwise an estimate that is too high would never be
# corrected.
_EXPLORATION_BONUS = 0.08
_VISIT_DECAY = 0.998


class PassShape(NamedTuple):
    length: int  # of the contexts, on average
    sequences: int = 1


@cache
def _blend(count: int, knots: tuple[int, ...], first_slot: int) -> tuple[np.ndarray, float]:
    """The weights that interpolate a count between two slots, and the log of the factor by which it exceeds the last
    slot.
    """
    weights = np.zeros(_SLOTS)
    for slot, unit in enumerate(np.eye(len(knots)), start=first_slot):
        weights[slot] = np.interp(count, knots, unit)
    return weights, math.log(max(1, count / knots[-1]))


@cache
def _widths(rows: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each width: the two results of `_blend`, and how much adding one plain step to its cost adds to the log of
    that cost.
    """
    weights, beyond = map(np.array, zip(*(_blend(count, WIDTHS, 0) for count in rows), strict=True))
    return weights, beyond, np.exp(-weights[:, : len(WIDTHS)] @ np.log(_PRIOR) - beyond)


def _prior() -> tuple[np.ndarray, np.ndarray]:
    """The filter's initial mean and covariance.

    The state has each slot's log seconds with no context, then how fast each of them rises with the context, and then
    the cost of one more sequence.
    """
    size, widths = 2 * _SLOTS + 1, len(WIDTHS)
    covariance, rows = np.zeros((size, size)), np.log(WIDTHS)
    for first, deviations in ((0, _STEP_DEVIATION), (widths, _DRAFT_DEVIATION)):
        walked, slots = np.cumsum(np.square(deviations)), slice(first, first + len(deviations))
        covariance[slots, slots] = np.minimum.outer(walked, walked)
    covariance[:widths, :widths] += _SLOPE_DEVIATION**2 * np.outer(rows, rows)
    covariance[:_SLOTS, :_SLOTS] += 100  # Their common level is unknown.
    passes, drafts = slice(_SLOTS, _SLOTS + widths), slice(_SLOTS + widths, 2 * _SLOTS)
    covariance[passes, passes] = 0.1**2 * np.eye(widths) + 0.3**2 + 0.15**2 * np.outer(rows, rows)
    covariance[drafts, drafts] = 0.3**2
    covariance[-1, -1] = _SEQUENCE_DEVIATION**2
    mean = [np.log(_PRIOR), np.log(_DRAFT_PRIOR), 0.3 + 0.15 * rows, [0.1] * len(_DRAFTS), [_SEQUENCE_PRIOR]]
    return np.concatenate(mean), covariance


def _depth(length: int) -> float:
    return math.log1p(length / 8192)


class Costs:
    def __init__(self) -> None:
        self._state, self._covariance = _prior()
        self._drift = np.diag([_SHAPE_DRIFT**2] * 2 * _SLOTS + [0])
        self._drift[:_SLOTS, :_SLOTS] += _LEVEL_DRIFT**2
        self._visits = np.zeros(_SLOTS)
        self._warm: set[tuple[str, int]] = set()

    @property
    def step_seconds(self) -> float | None:
        """The time of a plain step with no context. It is None until something has been timed."""
        return math.exp(self._state[0]) if self._visits.any() else None

    def _in_steps(self, length: int) -> np.ndarray:
        logs = self._state[:_SLOTS] + _depth(length) * self._state[_SLOTS : 2 * _SLOTS]
        steps: np.ndarray = logs - logs[0]
        return steps

    def passes(self, rows: tuple[int, ...], shape: PassShape, explore: bool = False) -> list[float]:
        """The cost of a pass of each of these widths, in plain steps of a single sequence."""
        weights, beyond, dilution = _widths(rows)
        logs = weights @ self._in_steps(shape.length) + beyond
        costs = np.exp(logs + dilution * (max(self._state[-1], 0) * (shape.sequences - 1)))
        if explore:
            costs *= 1 - _EXPLORATION_BONUS / (1 + weights @ self._visits)
        return list(costs.tolist())

    def prices(self, least: int, shape: PassShape) -> list[tuple[int, float]]:
        """Each width from `least` up, with its cost."""
        widths = (least, *(width for width in WIDTHS if width > least))
        return list(zip(widths, self.passes(widths, shape, explore=True), strict=True))

    def draft(self, length: int, drafts: int) -> float:
        if not drafts:
            return 0.0
        weights, beyond = _blend(drafts, _DRAFTS, len(WIDTHS))
        return math.exp(weights @ self._in_steps(length) + beyond)

    def round(self, rows: int, shape: PassShape, drafts: int = 0) -> float:
        return self.draft(shape.length, drafts) + self.passes((rows,), shape)[0]

    @property
    def plain_step_is_stale(self) -> bool:
        """Whether other rounds have run for a while with no plain step to compare them with."""
        return bool(not self.has_timed(1) and self._visits[1 : len(WIDTHS)].sum() > 4)

    def has_timed(self, rows: int) -> bool:
        """Whether a pass of this width has been timed lately."""
        return bool(_blend(rows, WIDTHS, 0)[0] @ self._visits >= 0.5)

    def observe_pass(self, rows: int, shape: PassShape, seconds: float) -> None:
        self._visits *= _VISIT_DECAY
        self._covariance += self._drift
        weights, beyond, dilution = _widths((rows,))
        others = dilution[0] * (shape.sequences - 1)
        self._observe(("pass", rows), weights[0], shape.length, others, seconds / math.exp(beyond[0]))

    def observe_draft(self, length: int, drafts: int, seconds: float) -> None:
        weights, beyond = _blend(drafts, _DRAFTS, len(WIDTHS))
        self._observe(("draft", drafts), weights, length, 0, seconds / math.exp(beyond))

    def _observe(self, kind: tuple[str, int], slots: np.ndarray, length: int, others: float, seconds: float) -> None:
        if kind not in self._warm:
            # The first run of a shape also compiles its kernels.
            self._warm.add(kind)
            return
        self._visits += slots
        design = np.concatenate([slots, slots * _depth(length), [others]])
        shared = self._covariance @ design
        variance = design @ shared + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - design @ self._state
        # One stall, such as a laptop's sleep, says little about the next round.
        bound = 2.5 * math.sqrt(variance)
        self._state += shared * max(-bound, min(bound, surprise)) / variance
        self._covariance -= np.outer(shared, shared) / variance
