"""What the planner is compared with, and the planner without one of its parts."""

import math
from collections.abc import Hashable

from minicpm_edge.decoding.planning.backoff import Backoff
from minicpm_edge.decoding.planning.calibration import Calibration
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Decision, Offer, Outcome, Plan, Speculation, Timing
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
    """So many of the draft's tokens. With `lookup` it is mlx-dspark's policy, which looks up after a match."""

    def __init__(self, length: int, lookup: bool = False) -> None:
        super().__init__()
        self._length, self._lookup = length, lookup

    def choose_sources(self, offers: list[Offer]) -> list[Source]:
        usual: Source = "draft" if self._length else "none"
        return ["lookup" if self._lookup and _matched(o.proposal) >= _PEER_MATCH else usual for o in offers]

    def plan(self, offers: list[Offer]) -> Plan:
        lengths = [min(self._most(offer.proposal), len(offer.proposal.tokens)) for offer in offers]
        return Plan([Decision(length, "", []) for length in lengths], stays_plain=not self._length)

    def _most(self, proposal: Proposal) -> int:
        if proposal.source != "lookup":
            return self._length
        return 2 * _matched(proposal) if _matched(proposal) >= _PEER_LONG_MATCH else _PEER_LOOKUP

    def observe(self, outcomes: list[Outcome], timing: Timing) -> None:
        pass


class _Uncalibrated(Calibration):
    def learn(self, proposal: Proposal, written: list[int]) -> None:
        pass


class _NeverPausing(Backoff):
    def drafted(self, tokens: int, cost: float, promising: bool) -> None:
        super().drafted(tokens, cost, promising)
        self.pause = 0


class Without(Planner):
    def __init__(self, part: str) -> None:
        super().__init__()
        self._part = part

    def begin(self, settings: Hashable) -> Speculation:
        speculation = super().begin(settings)
        if self._part == "calibration":
            speculation.calibration = _Uncalibrated()
        if self._part == "backoff" and not isinstance(speculation.backoff, _NeverPausing):
            speculation.backoff = _NeverPausing()
        return speculation
