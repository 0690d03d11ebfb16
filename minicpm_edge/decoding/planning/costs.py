"""What a pass costs on this machine, by its rows and its shape, learned from the rounds that run.

A Kalman filter over log seconds. Widths share a level that drifts, so that throttling seen at one width
moves all of them, and neighbouring widths inform each other, so that few need to be tried.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

# The rows that a pass may have. Past 8, costs rise in steps, and only the top of a step is worth taking.
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
# The drafts that may run together, likewise.
_DRAFTS = (1, 2, 4, 8)
_SLOTS = len(WIDTHS) + len(_DRAFTS)

# A first guess in plain steps for each width, and the doubt about each step up. Then the same for drafts.
_PRIOR = np.array((1, 1.1, 1.2, 1.27, 1.33, 1.38, 1.42, 1.45, 2.0, 2.2, 3.2, 3.5, 5.0, 6.4))
_STEP_DOUBT = (0, 0.25, 0.12, 0.12, 0.1, 0.08, 0.08, 0.08, 0.2, 0.12, 0.2, 0.12, 0.12, 0.1)
_DRAFT_PRIOR, _DRAFT_DOUBT = (0.3, 0.5, 0.85, 1.55), (0.6, 0.2, 0.15, 0.15)
# Where a few rows prove dear, many will be dearer, and nobody need wait for a wide pass to show it.
_STEEPNESS_DOUBT = 0.5
# What a shape adds, in plain steps: its first guess, and the doubt about it.
_EXTRAS = {"a_segment": (0.04, 0.04), "a_trees_piece": (0.02, 0.03), "a_trees_piece_by_depth": (0.05, 0.1)}
_NOISE, _LEVEL_DRIFT, _SHAPE_DRIFT = 0.1, 0.02, 0.003
# A width looks this much cheaper until it has been timed, or a wrong guess would never be put right.
_OPTIMISM = 0.08
_VISIT_DECAY = 0.998
_MAX_PRICES = 16


class PassShape(NamedTuple):
    length: int  # of the contexts, on average
    segments: int = 1
    branching: float = 0  # the share of the segments that are trees


@cache
def _blend(count: int, knots: tuple[int, ...], first_slot: int) -> tuple[np.ndarray, float]:
    """The slots that a count lies between, and the log of how far it lies beyond the last."""
    weights = np.zeros(_SLOTS)
    for slot, unit in enumerate(np.eye(len(knots)), start=first_slot):
        weights[slot] = np.interp(count, knots, unit)
    return weights, math.log(max(1, count / knots[-1]))


@cache
def _widths(rows: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of these widths: its slots, its excess, and how much a plain step added to it adds to its log."""
    weights, beyond = map(np.array, zip(*(_blend(count, WIDTHS, 0) for count in rows), strict=True))
    return weights, beyond, np.exp(-weights[:, : len(WIDTHS)] @ np.log(_PRIOR) - beyond)


def _prior() -> tuple[np.ndarray, np.ndarray]:
    """Each slot's log seconds with no context, then how fast each rises with the context, then the extras."""
    size, widths = 2 * _SLOTS + len(_EXTRAS), len(WIDTHS)
    covariance, rows = np.zeros((size, size)), np.log(WIDTHS)
    for first, doubts in ((0, _STEP_DOUBT), (widths, _DRAFT_DOUBT)):
        walked, slots = np.cumsum(np.square(doubts)), slice(first, first + len(doubts))
        covariance[slots, slots] = np.minimum.outer(walked, walked)
    covariance[:widths, :widths] += _STEEPNESS_DOUBT**2 * np.outer(rows, rows)
    covariance[:_SLOTS, :_SLOTS] += 100  # Their common level is unknown.
    passes, drafts = slice(_SLOTS, _SLOTS + widths), slice(_SLOTS + widths, 2 * _SLOTS)
    covariance[passes, passes] = 0.1**2 * np.eye(widths) + 0.3**2 + 0.15**2 * np.outer(rows, rows)
    covariance[drafts, drafts] = 0.3**2
    extras, doubts = zip(*_EXTRAS.values(), strict=True)
    covariance[2 * _SLOTS :, 2 * _SLOTS :] = np.diag(np.square(doubts))
    mean = [np.log(_PRIOR), np.log(_DRAFT_PRIOR), 0.3 + 0.15 * rows, [0.1] * len(_DRAFTS), extras]
    return np.concatenate(mean), covariance


def _depth(length: int) -> float:
    return math.log1p(length / 8192)


class Costs:
    def __init__(self) -> None:
        self._state, self._covariance = _prior()
        self._drift = np.diag([_SHAPE_DRIFT**2] * 2 * _SLOTS + [0] * len(_EXTRAS))
        self._drift[:_SLOTS, :_SLOTS] += _LEVEL_DRIFT**2
        self._visits = np.zeros(_SLOTS)
        self.exploring = True  # whether prices are hopeful
        self._warm: set[tuple[str, int]] = set()
        self._prices: dict[tuple[int, PassShape, bool], list[tuple[int, float]]] = {}

    @property
    def step_seconds(self) -> float | None:
        """A plain step with no context, once anything has been timed."""
        return math.exp(self._state[0]) if self._visits.any() else None

    def _in_steps(self, length: int) -> np.ndarray:
        logs = self._state[:_SLOTS] + _depth(length) * self._state[_SLOTS : 2 * _SLOTS]
        steps: np.ndarray = logs - logs[0]
        return steps

    def passes(self, rows: np.ndarray, shape: PassShape, hopeful: bool = False) -> np.ndarray:
        """The cost of a pass of each of these widths, in lone plain steps. Hope favours those seldom timed."""
        weights, beyond, dilution = _widths(tuple(rows.tolist()))
        logs = weights @ self._in_steps(shape.length) + beyond
        if shape.segments > 1 or shape.branching:
            logs += dilution * (np.maximum(self._state[2 * _SLOTS :], 0) @ self._extras(rows, shape))
        costs: np.ndarray = np.exp(logs)
        return costs * (1 - _OPTIMISM / (1 + weights @ self._visits)) if hopeful else costs

    def prices(self, least: int, shape: PassShape) -> list[tuple[int, float]]:
        """Each width from `least` up, with its cost. They are kept until the next timing."""
        if (key := (least, shape, self.exploring)) not in self._prices:
            widths = [least, *(width for width in WIDTHS if width > least)]
            costs = self.passes(np.array(widths), shape, self.exploring).tolist()
            if len(self._prices) == _MAX_PRICES:
                self._prices.clear()
            self._prices[key] = list(zip(widths, costs, strict=True))
        return self._prices[key]

    def draft(self, length: int, drafts: int) -> float:
        if not drafts:
            return 0.0
        weights, beyond = _blend(drafts, _DRAFTS, len(WIDTHS))
        return math.exp(weights @ self._in_steps(length) + beyond)

    def round(self, rows: int, shape: PassShape, drafts: int = 0) -> float:
        return self.draft(shape.length, drafts) + float(self.passes(np.array([rows]), shape)[0])

    @staticmethod
    def _extras(rows: np.ndarray, shape: PassShape) -> np.ndarray:
        """[extras, widths]. A tree attends four rows at a time, and its path may have to be moved."""
        pieces = shape.branching * np.maximum(rows / 4 - shape.segments / 2, 0)
        return np.array([np.full(len(rows), shape.segments - 1), pieces, pieces * _depth(shape.length)])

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
        extras = dilution[0] * self._extras(np.array([rows]), shape)[:, 0]
        self._observe(("pass", rows), weights[0], shape.length, extras, seconds / math.exp(beyond[0]))

    def observe_draft(self, length: int, drafts: int, seconds: float) -> None:
        weights, beyond = _blend(drafts, _DRAFTS, len(WIDTHS))
        self._observe(("draft", drafts), weights, length, np.zeros(len(_EXTRAS)), seconds / math.exp(beyond))

    def _observe(
        self, kind: tuple[str, int], slots: np.ndarray, length: int, extras: np.ndarray, seconds: float
    ) -> None:
        if kind not in self._warm:
            # The first run of a shape also compiles its kernels.
            self._warm.add(kind)
            return
        self._visits += slots
        self._prices.clear()
        design = np.concatenate([slots, slots * _depth(length), extras])
        shared = self._covariance @ design
        variance = design @ shared + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - design @ self._state
        # One stall, such as a laptop's sleep, says little about the next round.
        bound = 2.5 * math.sqrt(variance)
        self._state += shared * max(-bound, min(bound, surprise)) / variance
        self._covariance -= np.outer(shared, shared) / variance
