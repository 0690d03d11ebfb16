"""Which guesses of which requests are worth a row of the target's pass. Confidences and costs in, plans out."""

import copy
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from minicpm_edge.decoding.planning.costs import Costs, PassShape
from minicpm_edge.decoding.planning.graft import graft
from minicpm_edge.decoding.planning.guesses import Guesses, GuessSource
from minicpm_edge.decoding.planning.outlook import HOPED_SURVIVAL, Experience, Outlook, Plan, Round
from minicpm_edge.decoding.planning.selection import Alternatives, best_chain, rank, survival_of, unbiased_length
from minicpm_edge.decoding.planning.tuning import Tuning

_MAX_EXPERIENCES = 16
# A copy must beat the average round by this many tokens: text that repeats is easy for the draft too.
_COPY_MARGIN = 1.0
# How fast a reply's outlook follows its drafts, and how fast hope returns while it goes without.
_FOLLOWING, _HOPE = 0.2, 0.01
# Reading a draft costs the host's time, a wait, and the first layer's graph before the device starts again.
_WAIT_SECONDS = 0.0004
# In tokens: one sure round does not yet speak for the next.
_FIRST_DOUBT = 0.5


class PassTiming(NamedTuple):
    """Seconds; None where the time belongs partly to other work."""

    drafting: float | None  # from the last verdict until the draft could be read
    planning: float
    verifying: float | None


class Planner:
    def __init__(self, tuning: Tuning | None = None, costs: Costs | None = None) -> None:
        self.tuning, self.costs = tuning or Tuning(), costs or Costs()
        self._experiences: dict[Hashable, Experience] = {}
        self._rate = 1.0  # the tokens that a plain step's worth of time is expected to yield: the price of time
        self._reading_seconds = 0.0

    @property
    def step_seconds(self) -> float | None:
        return self.costs.step_seconds

    def seconds_for(self, plans: Sequence[Plan]) -> float:
        rows = np.array([max(1, sum(plan.rows for plan in plans))])
        return (self.step_seconds or 0) * float(self.costs.passes(rows, PassShape(0, max(1, len(plans))))[0])

    def begin(
        self, settings: Hashable, drafted: GuessSource, scheduled: bool, tokens_left: int, block_size: int = 7
    ) -> Outlook:
        """Replies with equal `settings` share what is learned about their guesses."""
        key = (settings, drafted)
        known = self._experiences.pop(key) if key in self._experiences else Experience()
        self._experiences[key] = known
        if len(self._experiences) > _MAX_EXPERIENCES:
            del self._experiences[next(iter(self._experiences))]
        pacing = copy.copy(known.pacing)
        pacing.begin_reply()
        own = known.calibrations["copy"].fork()
        return Outlook(
            drafted, scheduled, known, pacing, own, (known.survival + HOPED_SURVIVAL) / 2, tokens_left, block_size
        )

    def choose(self, outlooks: Sequence[Outlook]) -> None:
        """Set where each reply's next guesses should come from."""
        for outlook in outlooks:
            outlook.wanted, outlook.unread_guesses = "plain" if outlook.scheduled else outlook.drafted, 0
        if len(outlooks) == 1 and outlooks[0].scheduled:
            self._choose_alone(outlooks[0])
        elif any(outlook.scheduled for outlook in outlooks):
            self._choose_together(outlooks)

    def _choose_alone(self, outlook: Outlook) -> None:
        pacing = outlook.pacing
        if self.costs.plain_step_is_stale and self.tuning.pause and not pacing.pause:
            pacing.rest()
        self._rate = 1.0 if outlook.drafted == "plain" else pacing.rate
        if not pacing.pause and outlook.tokens_left > 1:
            outlook.wanted = outlook.drafted
        if outlook.copy.tokens:
            options = Alternatives(self.costs, 1, survival_of(outlook, outlook.copy), PassShape(outlook.length))
            count, surplus = options.best(self._rate)
            if count and surplus > (0 if outlook.wanted == "plain" else _COPY_MARGIN):
                outlook.wanted = "copy"
        if outlook.wanted == "tree" and outlook.loss_unread is not None and self.step_seconds:
            reading = self._rate * (self._reading_seconds + _WAIT_SECONDS) / self.step_seconds
            best = int(outlook.loss_unread.argmin())
            if outlook.loss_unread[best] < reading and best + 1 < outlook.tokens_left:
                outlook.unread_guesses = best + 1

    def _choose_together(self, outlooks: Sequence[Outlook]) -> None:
        """Draft for none, the better half or all, whichever their recent drafts say would write the fastest."""
        fixed = [outlook for outlook in outlooks if outlook.wanted != "plain"]
        copies = {o: survival_of(o, o.copy) for o in outlooks if o.scheduled and o.copy.tokens}
        able = [o for o in outlooks if o.scheduled and o.drafted != "plain" and o.tokens_left > 1]
        able = [o for o in able if o not in copies or copies[o].sum() < o.survival.sum() + _COPY_MARGIN]
        able.sort(key=lambda outlook: -outlook.survival.sum())
        shape = PassShape(sum(outlook.length for outlook in outlooks) // len(outlooks), len(outlooks))
        candidates = []
        for count in sorted({0, (len(able) + 1) // 2, len(able)}):
            hoped = [o.survival for o in able[:count]] + [s for o, s in copies.items() if o not in able[:count]]
            options = Alternatives(
                self.costs,
                len(outlooks) + sum(o.block_size for o in fixed),
                -np.sort(-np.concatenate([[], *hoped])),
                shape,
            )
            rate = options.best_rate(self.costs.draft(shape.length, count + len(fixed)))
            candidates.append((rate, -count, options.best(rate)[0]))
        self._rate, fewer, guesses = max(candidates)
        for outlook in copies if guesses else ():
            outlook.wanted = "copy"
        for outlook in able[:-fewer]:
            outlook.wanted = outlook.drafted

    def plan(self, proposals: Sequence[tuple[Outlook, Guesses]]) -> list[Plan]:
        """Verify the guesses that yield the most tokens beyond what their time would yield elsewhere."""
        shape = PassShape(sum(o.length for o, _ in proposals) // max(1, len(proposals)), len(proposals))
        plans: dict[Outlook, Plan] = {}
        pooled: dict[Outlook, tuple[Guesses, np.ndarray]] = {}
        for outlook, guesses in proposals:
            if not (outlook.scheduled and guesses.tokens):
                plans[outlook] = Plan(outlook, guesses, range(len(guesses.parents)))
            elif guesses.source == "chain":
                length = unbiased_length(survival_of(outlook, guesses), self.costs, shape, self._rate)
                plans[outlook] = Plan(outlook, guesses, range(length))
            else:
                guesses = self._with_copy(outlook, guesses, outlook.copy)
                pooled[outlook] = guesses, survival_of(outlook, guesses)
        if pooled:
            rows = len(pooled) + sum(plan.rows for plan in plans.values())
            drafts = sum(guesses.source in ("tree", "chain") for _, guesses in proposals)
            chosen, _ = self._select(list(pooled.values()), rows, shape, drafts)
            for (outlook, (guesses, _)), own in zip(pooled.items(), chosen, strict=True):
                plans[outlook] = Plan(outlook, guesses, guesses.depth_first(own))
        return [plans[outlook] for outlook, _ in proposals]

    def _with_copy(self, outlook: Outlook, guesses: Guesses, copied: Guesses) -> Guesses:
        if guesses.source == "tree" and copied.tokens and self.tuning.grafts:
            return graft(guesses, copied, outlook.copy_calibration.log_odds(copied.evidence))
        return guesses

    def _select(
        self, pooled: list[tuple[Guesses, np.ndarray]], rows: int, shape: PassShape, drafts: int
    ) -> tuple[list[list[int]], float]:
        """Each request's share of the likeliest guesses of all, and their surplus."""
        owners, indices, survival = rank([survival for _, survival in pooled])
        trees = sum(guesses.source == "tree" for guesses, _ in pooled)
        options = Alternatives(self.costs, rows, survival, shape._replace(branching=trees / shape.segments))
        # Over many requests one round is much like the next, so its own best speed is the price of time.
        rate = self._rate if shape.segments == 1 else options.best_rate(self.costs.draft(shape.length, drafts))
        count, surplus = options.best(rate)
        if trees == shape.segments == 1:
            path = best_chain(*pooled[0])
            length, of_chain = Alternatives(self.costs, rows, pooled[0][1][path], shape).best(rate)
            if of_chain >= surplus:
                return [path[:length]], of_chain
        return [indices[:count][owners[:count] == owner].tolist() for owner in range(len(pooled))], surplus

    def stays_plain(self, plans: Sequence[Plan]) -> bool:
        """Whether the round after this one will be plain too, so that it may start before this one is read."""
        outlooks = [plan.outlook for plan in plans]
        if len(plans) == 1 and outlooks[0].drafted != "plain" and outlooks[0].pacing.pause <= 1:
            return False
        plain = all(plan.guesses.source == "plain" for plan in plans)
        return plain and all(outlook.wanted == "plain" and outlook.tokens_left > 1 for outlook in outlooks)

    def observe(self, rounds: Sequence[Round], timing: PassTiming) -> None:
        if not any(played.plan.outlook.scheduled for played in rounds):
            return
        plans = [played.plan for played in rounds]
        branching = sum(plan.branches for plan in plans) / len(plans)
        shape = PassShape(sum(played.length for played in rounds) // len(rounds), len(rounds), branching)
        rows, drafts = sum(plan.rows for plan in plans), sum(p.guesses.source in ("tree", "chain") for p in plans)
        # A draft that was not read runs on into the pass, and the two cannot be timed apart.
        if all(plan.guesses.tokens or not plan.chosen for plan in plans):
            if drafts and timing.drafting is not None:
                self.costs.observe_draft(shape.length, drafts, timing.drafting + timing.planning)
                self._reading_seconds += _FOLLOWING * (timing.planning / drafts - self._reading_seconds)
            if timing.verifying is not None and (drafts or timing.drafting is not None):
                before = 0 if drafts else (timing.drafting or 0) + timing.planning
                self.costs.observe_pass(rows, shape, timing.verifying + before)
        for played in rounds:
            if played.plan.outlook.scheduled:
                self._learn(played, shape)

    def _learn(self, played: Round, shape: PassShape) -> None:
        outlook, guesses, known = played.plan.outlook, played.guesses, played.plan.outlook.experience
        if guesses is not played.plan.guesses:
            guesses = self._with_copy(outlook, guesses, played.copy)
        # A copy that was passed over is still judged by what the target wrote.
        if played.copy.tokens and self.tuning.calibrate:
            for calibration in (known.calibrations["copy"], outlook.copy_calibration):
                calibration.learn(played.copy, played.copy.outcomes(played.tokens))
        if guesses.source not in ("tree", "chain") or not guesses.tokens:
            outlook.pacing.undrafted(len(played.tokens))
            outlook.survival = outlook.survival + _HOPE * np.maximum(HOPED_SURVIVAL - outlook.survival, 0)
            return
        if self.tuning.calibrate:
            known.calibrations[guesses.source].learn(guesses, guesses.outcomes(played.tokens))
        survival = known.calibrations[guesses.source].survival(guesses)
        likeliest = np.concatenate([-np.sort(-survival), np.zeros_like(HOPED_SURVIVAL)])[: len(HOPED_SURVIVAL)]
        outlook.survival = outlook.survival + _FOLLOWING * (likeliest - outlook.survival)
        known.survival += _FOLLOWING / 4 * (likeliest - known.survival)
        if shape.segments == 1:
            cost = self.costs.draft(shape.length, 1) + float(self.costs.passes(np.array([played.plan.rows]), shape)[0])
            promising = guesses.tokens[0] == played.tokens[0] or not self.tuning.pause
            outlook.pacing.drafted(len(played.tokens), cost, promising)
            known.pacing = outlook.pacing
            if guesses.source == "tree" and self.tuning.unread and not outlook.must_read:
                self._weigh_not_reading(outlook, guesses, survival, PassShape(shape.length))

    def _weigh_not_reading(self, outlook: Outlook, tree: Guesses, survival: np.ndarray, shape: PassShape) -> None:
        """Compare the best plan for this tree with each length of the chain that needs no reading."""
        _, surplus = self._select([(tree, survival)], 1, shape, 1)
        chain = np.zeros(outlook.block_size)
        path = tree.first_choices()[: len(chain)]
        chain[: len(path)] = survival[path]
        rows = np.arange(2, len(chain) + 2)
        loss = surplus - (1 + np.cumsum(chain) - self._rate * self.costs.passes(rows, shape))
        last = loss + _FIRST_DOUBT if outlook.loss_unread is None else outlook.loss_unread
        outlook.loss_unread = last + _FOLLOWING * (loss - last)
