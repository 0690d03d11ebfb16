"""What the planner is given, what it returns, and what it keeps."""

from dataclasses import dataclass, field
from typing import NamedTuple

from minicpm_edge.decoding.planning.backoff import Backoff
from minicpm_edge.decoding.planning.calibration import Calibration
from minicpm_edge.decoding.proposal import NOTHING, Proposal

# The survival of a draft's tokens that is assumed until some have been seen.
PRIOR_SURVIVAL = tuple(0.75 * 0.8**index for index in range(7))


@dataclass
class Speculation:
    """What has been learned about one sequence's proposals. Only `Planner.observe` changes it."""

    calibration: Calibration = field(default_factory=Calibration)
    backoff: Backoff = field(default_factory=Backoff)
    survival: list[float] = field(default_factory=lambda: list(PRIOR_SURVIVAL))  # of its recent drafts, on average


class Offer(NamedTuple):
    """One decoding sequence, as the planner sees it."""

    speculation: Speculation
    length: int  # of its context
    tokens_left: int
    scheduled: bool
    can_draft: bool
    proposal: Proposal
    free: Proposal = NOTHING  # what prompt lookup or the grammar had, whether or not it became the proposal


class Decision(NamedTuple):
    verified: int  # how many of the proposal's tokens get a row
    reason: str
    chances: list[float]  # that each is right, if those before it are


class Plan(NamedTuple):
    decisions: list[Decision]
    stays_plain: bool  # nobody speculates in this round or the next, which may therefore start early


class Outcome(NamedTuple):
    offer: Offer
    decision: Decision
    tokens: list[int]  # the accepted ones, then the target's own


class Timing(NamedTuple):
    """Seconds; None where a part of the time belongs to other work."""

    proposing: float | None  # from the last verdict until the plan was made
    verifying: float | None
