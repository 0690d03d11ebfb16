"""What the planner is compared with, and the planner without one of its parts."""

import math
from collections.abc import Mapping

from minicpm_edge.decoding.planning.backoff import Backoff
from minicpm_edge.decoding.planning.calibration import Calibration
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Decision, Key, Offer, Plan, Speculation, StepTiming
from minicpm_edge.decoding.proposal import Proposal
from minicpm_edge.events import Source

_PEER_MATCH, _PEER_LOOKUP, _PEER_LONG_MATCH = 4, 6, 8


def _matched(proposal: Proposal) -> int:
    """The length of a lookup's match, from the rise in confidence that one more token gives."""
    if len(proposal.confidences) < 2:
        return 0
    rise = proposal.confidences[1] - proposal.confidences[0]
    return round(1 / math.expm1(rise / 1.3)) if rise else 64


class FixedLength(Planner):
    """Always verifies this many draft tokens.

    With `lookup` it is mlx-dspark's policy, which uses prompt lookup after a match.
    """

    def __init__(self, length: int, lookup: bool = False) -> None:
        super().__init__()
        self._length, self._lookup = length, lookup

    def choose_sources(self, offers: list[Offer]) -> list[Source]:
        usual: Source = "draft" if self._length else "none"
        return ["lookup" if self._lookup and _matched(o.proposal) >= _PEER_MATCH else usual for o in offers]

    def decide(self, offers: list[Offer]) -> list[Decision]:
        return [Decision(o, min(self._most(o.proposal), len(o.proposal.tokens)), "", []) for o in offers]

    def stays_plain(self, offer: Offer, sequences: int) -> bool:
        return not self._length

    def _most(self, proposal: Proposal) -> int:
        if proposal.source != "lookup":
            return self._length
        return 2 * _matched(proposal) if _matched(proposal) >= _PEER_LONG_MATCH else _PEER_LOOKUP

    def observe(self, plan: Plan[Key], written: Mapping[Key, list[int]], timing: StepTiming) -> None:
        pass


class _Uncalibrated(Calibration):
    def learn(self, proposal: Proposal, written: list[int]) -> None:
        pass


class _NeverPausing(Backoff):
    def drafted(self, tokens: int, cost: float, promising: bool) -> None:
        super().drafted(tokens, cost, promising)
        self.pause = 0


def planner_without(part: str) -> Planner:
    calibration = _Uncalibrated() if part == "calibration" else Calibration()
    return Planner(prior=Speculation(calibration, _NeverPausing() if part == "backoff" else Backoff()))
