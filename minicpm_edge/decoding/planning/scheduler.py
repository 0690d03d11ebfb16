"""Which guesses are worth a row of the target's pass. Confidences and measured costs in, a plan out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from minicpm_edge.decoding.planning.calibration import Calibration
from minicpm_edge.decoding.planning.costs import WIDTHS, Costs
from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses, GuessSource
from minicpm_edge.decoding.planning.pacing import Pacing
from minicpm_edge.decoding.planning.tuning import Tuning

_GUESS_COUNTS = np.array(WIDTHS) - 1
# A copy must beat the average round by this many tokens: text that repeats is easy for the draft too.
_COPY_MARGIN = 0.3


@dataclass(frozen=True)
class Plan:
    guesses: Guesses
    chosen: Sequence[int] = ()  # the guesses to verify, in the order of their rows
    run_ahead: bool = False  # the next round will be plain too, so it may start before this one is read


@dataclass(frozen=True)
class Round:
    """What came of a plan."""

    plan: Plan
    length: int  # of the context before it
    tokens: list[int]  # the accepted guesses, then the target's own token
    propose_seconds: float
    verify_seconds: float | None  # None where the time belongs partly to another round


class Policy(Protocol):
    """`tokens_left` is the number of tokens that the reply may still have."""

    def choose(self, copy: Guesses, length: int, tokens_left: int) -> GuessSource:
        """Where the next round's guesses should come from."""

    def plan(self, guesses: Guesses, length: int, tokens_left: int) -> Plan: ...

    def observe(self, played: Round) -> None: ...


class FixedPolicy:
    """Verify everything from one source: `schedule="fixed"`, or with no source, `"off"`."""

    def __init__(self, source: GuessSource) -> None:
        self._source = source

    def choose(self, copy: Guesses, length: int, tokens_left: int) -> GuessSource:
        return self._source

    def plan(self, guesses: Guesses, length: int, tokens_left: int) -> Plan:
        return Plan(guesses, range(len(guesses.parents)), run_ahead=self._source == "plain" and tokens_left > 1)

    def observe(self, played: Round) -> None:
        pass


class Scheduler:
    """`schedule="auto"`, for one set of sampling settings. `drafted` is the source that the draft gives."""

    def __init__(self, costs: Costs, drafted: GuessSource, tuning: Tuning) -> None:
        self._costs, self._drafted, self._tuning = costs, drafted, tuning
        self.calibrations = {source: Calibration(source) for source in ("copy", "tree", "chain")}
        self.pacing = Pacing()
        self._copy = NOTHING
        self._wanted: GuessSource = "plain"

    @property
    def _rate(self) -> float:
        return 1.0 if self._drafted == "plain" else self.pacing.rate

    def choose(self, copy: Guesses, length: int, tokens_left: int) -> GuessSource:
        self._copy = copy
        if self._costs.plain_step_is_stale and self._tuning.pause and not self.pacing.pause:
            self.pacing.rest()
        self._wanted = "plain" if self.pacing.pause or tokens_left == 1 else self._drafted
        if copy.tokens:
            chosen, surplus = self._best(copy, length, tokens_left)
            if chosen and surplus > _COPY_MARGIN:
                self._wanted = "copy"
        return self._wanted

    def plan(self, guesses: Guesses, length: int, tokens_left: int) -> Plan:
        if guesses.source == "plain":
            still_resting = self._drafted == "plain" or self.pacing.pause > 1
            return Plan(guesses, run_ahead=self._wanted == "plain" and still_resting and tokens_left > 1)
        if guesses.source == "chain":
            return Plan(guesses, range(self._unbiased_length(guesses, length, tokens_left)))
        chosen, _ = self._best(guesses, length, tokens_left)
        return Plan(guesses, guesses.depth_first(chosen) if guesses.source == "tree" else chosen)

    def _best(self, guesses: Guesses, length: int, tokens_left: int) -> tuple[list[int], float]:
        """The guesses that yield the most tokens beyond what their time would yield elsewhere, and that surplus.

        Choosing so in every round gives the most tokens a second over the whole reply.
        """
        survival = self.calibrations[guesses.source].survival(guesses)
        if tokens_left <= len(survival):
            depths: list[int] = []
            for parent in guesses.parents:
                depths.append(depths[parent] + 1 if parent >= 0 else 1)
            survival[np.array(depths) >= tokens_left] = 0
        ranked = np.argsort(-survival, kind="stable")
        counts = _GUESS_COUNTS[: np.searchsorted(_GUESS_COUNTS, len(ranked), side="right")]
        yields = np.concatenate([[1], 1 + np.cumsum(survival[ranked])])[counts]
        costs = self._costs.in_steps(length)[0] * self._costs.optimism()
        surplus = yields - self._rate * costs[: len(counts)]
        best = int(surplus.argmax())
        return ranked[: counts[best]].tolist(), float(surplus[best])

    def _unbiased_length(self, chain: Guesses, length: int, tokens_left: int) -> int:
        """Stop at the first token below a threshold that no token had a say in.

        A confidence depends on the token before it, so under rejection sampling, picking the best length
        after seeing them all would bias the text.
        """
        survival = self.calibrations["chain"].survival(chain)
        passes = self._costs.in_steps(length)[0] * self._costs.optimism()
        costs = np.interp(np.arange(len(survival) + 1), _GUESS_COUNTS, passes)
        for index, chance in enumerate(survival):
            cheapest_row = min((costs[end] - costs[index]) / (end - index) for end in range(index + 1, len(costs)))
            if index + 1 >= tokens_left or chance < self._rate * cheapest_row:
                return index
        return len(survival)

    def observe(self, played: Round) -> None:
        guesses, rows = played.plan.guesses, len(played.plan.chosen) + 1
        drafted = guesses.source in ("tree", "chain")
        if drafted:
            self._costs.observe_draft(played.length, played.propose_seconds)
        if played.verify_seconds is not None:
            seconds = played.verify_seconds + (0 if drafted else played.propose_seconds)
            self._costs.observe_pass(rows, played.length, seconds)
        # A copy that was passed over is still judged by what the target wrote.
        for judged in [self._copy, guesses] if drafted else [self._copy]:
            if judged.tokens and self._tuning.calibrate:
                self.calibrations[judged.source].learn(judged, judged.outcomes(played.tokens))
        if drafted:
            passes, draft = self._costs.in_steps(played.length)
            promising = guesses.tokens[0] == played.tokens[0] or not self._tuning.pause
            self.pacing.drafted(len(played.tokens), draft + float(np.interp(rows, WIDTHS, passes)), promising)
        else:
            self.pacing.undrafted(len(played.tokens))
