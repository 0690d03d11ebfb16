"""What the planner is given, what it returns, and what it keeps."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from minicpm_edge.decoding.planning.backoff import Backoff
from minicpm_edge.decoding.planning.calibration import Calibration
from minicpm_edge.decoding.planning.chunked_prefill import Chunk
from minicpm_edge.decoding.proposal import NOTHING, Proposal
from minicpm_edge.options import Schedule

# The survival of a draft's tokens that is assumed until some have been seen.
PRIOR_SURVIVAL = tuple(0.75 * 0.8**index for index in range(7))


# Whatever the caller identifies a sequence by. The planner never looks inside it.
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Speculation:
    """What has been learned about one sequence's proposals. Only `Planner.observe` changes it."""

    calibration: Calibration = field(default_factory=Calibration)
    backoff: Backoff = field(default_factory=Backoff)
    survival: list[float] = field(default_factory=lambda: list(PRIOR_SURVIVAL))  # of its recent drafts, on average


class Offer(NamedTuple):
    """One decoding sequence and its proposal, as the planner sees them."""

    speculation: Speculation
    length: int  # of its context
    tokens_left: int
    schedule: Schedule
    can_draft: bool
    proposal: Proposal
    free: Proposal = NOTHING  # what prompt lookup or the grammar had, whether or not it became the proposal

    @property
    def is_auto(self) -> bool:
        return self.schedule == "auto"

    @property
    def has_draft_tokens(self) -> bool:
        return self.proposal.source == "draft" and bool(self.proposal.tokens)


class Decision(NamedTuple):
    offer: Offer
    verified: int  # how many of the proposal's tokens get a row
    reason: str
    chances: list[float]  # that each token is right, if those before it are


@dataclass(frozen=True)
class Plan(Generic[Key]):
    """The rows of one pass."""

    decisions: dict[Key, Decision]  # for the sequences that decode
    chunks: dict[Key, Chunk]  # for those that prefill
    stays_plain: bool  # nobody speculates or prefills in this round or the next, so the next may start early

    def fed(self, key: Key) -> int:
        """How many of a sequence's pending tokens the pass takes: a chunk of its prompt, or else its anchor."""
        return self.chunks[key].rows if key in self.chunks else 1

    def drafted(self, key: Key) -> list[int]:
        """The proposed tokens that the pass verifies."""
        decision = self.decisions.get(key)
        return list(decision.offer.proposal.tokens[: decision.verified]) if decision else []


class StepTiming(NamedTuple):
    """In seconds. A time is None if it includes other work of the thread."""

    proposing: float | None  # from the last verdict until the plan was made
    verifying: float | None
    # A step that starts running ahead does more than one pass's work, and the step that ends it does less.
    is_one_pass: bool = True

    @property
    def seconds(self) -> float:
        return (self.proposing or 0) + (self.verifying or 0)
