"""Medians with intervals that assume nothing about the shape of the noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    median: float
    low: float | None  # A 95% interval needs six samples.
    high: float | None
    samples: int

    def show(self, digits: int = 1, scale: float = 1, unit: str = "") -> str:
        median = f"{self.median * scale:,.{digits}f}{unit}"
        if self.low is None or self.high is None:
            return median
        return f"{median} [{self.low * scale:,.{digits}f}, {self.high * scale:,.{digits}f}]"


def estimate(values: Sequence[float]) -> Estimate | None:
    """The median, between the two order statistics that hold it with 95% confidence or more."""
    if not values:
        return None
    ordered, count = sorted(values), len(values)
    outside, ways = 0, 1
    while 40 * ways <= 2**count:
        outside += 1
        ways += math.comb(count, outside)
    low, high = (ordered[outside - 1], ordered[-outside]) if outside else (None, None)
    return Estimate(float(np.median(ordered)), low, high, count)


def percentile(values: Sequence[float], rank: int, beyond: int = 10) -> float | None:
    """None unless at least `beyond` samples lie beyond it."""
    return float(np.percentile(values, rank)) if len(values) * (100 - rank) >= 100 * beyond else None
