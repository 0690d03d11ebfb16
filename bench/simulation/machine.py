"""What a round would cost on an Apple chip. docs/development.md gives the source of each figure."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minicpm_edge.kernels.mlx_ops.attention import SPLIT_ROWS, piece_rows

# Estimates for MiniCPM5 on an M4 Pro, in seconds. Other curves scale attention by their own plain step.
_STEP = {"4bit": 0.0063, "8bit": 0.011, "bf16": 0.0198}
_READ_A_KEY, _ROW_A_KEY = 43_008 / 273e9, 0.0015 / 16384
_WIDE_CALL = 1.90 / 0.81
_LAYERS, _DRAFT_LAYERS, _DRAFT_WINDOW, _CURVES_CONTEXT = 42, 5, 4096, 512
_DISPATCH, WAIT, _SORT = 2.25e-6, 0.0002, 130e-6
_TARGET_MEGABYTES = {"4bit": 1265, "8bit": 2390, "bf16": 4498}


class Overheads(NamedTuple):
    """What a runtime does around its passes."""

    draft_megabytes: dict[str, int]
    idle_after_verdict: float
    idle_after_draft: float
    cuts_chains: bool = True


OURS = Overheads({"4bit": 298, "8bit": 152, "bf16": 306}, 0.00033, 0.00074)
_PEER_MEGABYTES = {"4bit": 430, "8bit": 564, "bf16": 815}
# mlx-dspark does not wait between its draft and its pass when greedy. With top-p it waits three more times, and sorts.
PEER = {
    "greedy": Overheads(_PEER_MEGABYTES, 0.00037, -WAIT, cuts_chains=False),
    "sampled": Overheads(_PEER_MEGABYTES, 0.00037, 2 * WAIT + 15 * _SORT, cuts_chains=False),
}


@dataclass(frozen=True, eq=False)
class Machine:
    name: str
    weights: str
    curve: dict[str, list[float]]
    draft_scale: float = 1.0

    @cache  # noqa: B019  (there are only a few machines)
    def products(self, rows: int) -> float:
        """Interpolates linearly between a curve's points.

        Past the last point, the cost is proportional to the rows, which is the worst case.
        """
        known = self.curve["rows"]
        return float(np.interp(rows, known, self.curve["ms"])) * max(1, rows / known[-1]) / 1000

    def _call(self, rows: int, length: int) -> float:
        if rows > SPLIT_ROWS:
            return _WIDE_CALL * self._call(SPLIT_ROWS, length)
        beyond = max(0, length - _CURVES_CONTEXT)
        return beyond * (_READ_A_KEY + (rows - 1) * _ROW_A_KEY) * self.curve["ms"][0] / 1000 / _STEP[self.weights]

    def verifying(self, segments: Sequence[tuple[int, int]], overheads: Overheads) -> float:
        """Each segment is its rows and the length of its context."""
        seconds = self.products(sum(rows for rows, _ in segments)) + (len(segments) - 1) * 5 * _LAYERS * _DISPATCH
        for count, length in segments:
            size = piece_rows(count, length) if overheads.cuts_chains else count
            pieces = [min(size, count - first) for first in range(0, count, size)]
            seconds += sum(self._call(rows, length) for rows in pieces) + (len(pieces) - 1) * 3 * _LAYERS * _DISPATCH
        return seconds

    def drafting(self, lengths: Sequence[int], overheads: Overheads) -> float:
        share = overheads.draft_megabytes[self.weights] / _TARGET_MEGABYTES[self.weights] * self.draft_scale
        attention = sum(self._call(7, min(length, _DRAFT_WINDOW)) for length in lengths) * _DRAFT_LAYERS / _LAYERS
        return share * self.products(1) * self.products(7 * len(lengths)) / self.products(7) + attention


def machines(draft_scale: float = 1.0) -> list[Machine]:
    curves = json.loads(Path(__file__).with_name("cost_curves.json").read_text())
    name = "{chip}, {model}, {weights}, {kernel} ({kind})"
    return [Machine(name.format(**curve), curve["weights"], curve, draft_scale) for curve in curves]
