"""Plays replies through a planner as the real loop would, and adds up what the rounds would cost."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from bench.simulation.machine import WAIT, Habits, Machine, Rows
from bench.simulation.policies import OURS
from bench.simulation.replies import Recording
from minicpm_edge.decoding.drafting.copies import CopyIndex
from minicpm_edge.decoding.planning.calibration import chance, column
from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses, chain_parents
from minicpm_edge.decoding.planning.outlook import Outlook, Plan, Round
from minicpm_edge.decoding.planning.planner import PassTiming, Planner

# A planner sees timings this noisy, though it is charged the true ones.
_TIMING_NOISE = 0.05
# It is not told where a reply ends: only a budget would be known.
_BUDGET = 10_000


def _as_far_as_grown(tree: Guesses, outlook: Outlook) -> Guesses:
    """A recording holds the whole tree, likeliest first, and the loop would have stopped sooner."""
    reach = {-1: 1.0}
    for guess, odds in enumerate(tree.evidence[:, column("tree", "log_odds")].tolist()):
        reach[guess] = reach[tree.parents[guess]] * chance(odds)
        if reach[guess] < outlook.least_worth[guess]:
            return Guesses("tree", tree.tokens[:guess], tree.parents[:guess], tree.evidence[:guess])
    return tree


@dataclass
class _Playing:
    recording: Recording
    outlook: Outlook
    copies: CopyIndex | None
    at: int = 0

    def guesses(self, trees: bool) -> Guesses:
        if self.outlook.wanted != "tree":
            return self.outlook.copy if self.outlook.wanted == "copy" else NOTHING
        if self.outlook.unread_guesses:
            return Guesses("tree", parents=chain_parents(self.outlook.unread_guesses))
        return _as_far_as_grown((self.recording.trees if trees else self.recording.chains)[self.at], self.outlook)

    def play(self, plan: Plan) -> Round:
        unread = bool(plan.chosen) and not plan.guesses.tokens
        verified = self.recording.chains[self.at] if unread else plan.guesses
        right = self.recording.right_guesses(verified, self.at)
        accepted = len(set(right) & set(plan.chosen))
        tokens = self.recording.tokens[self.at + 1 : self.at + 2 + accepted]
        read = self.recording.trees[self.at] if unread else plan.guesses
        self.at += len(tokens)
        if self.copies:
            self.copies.extend(tokens)
        return Round(plan, read, self.outlook.copy, self.outlook.length, tokens)


def play(
    planner: Planner,
    recordings: Sequence[Recording],
    machine: Machine,
    habits: Habits = OURS,
    context: int = 512,
    concurrency: int = 1,
) -> float:
    """The seconds until all the replies are written, with `concurrency` of them running at a time."""
    jitter, total, ahead = random.Random(0), 0.0, False
    waiting, running = list(reversed(recordings)), list[_Playing]()
    while waiting or running:
        while waiting and len(running) < concurrency:
            recording, index = waiting.pop(), getattr(planner, "copy_index", CopyIndex)
            copies = index(recording.prompt + recording.tokens[:1]) if planner.tuning.copies else None
            running.append(_Playing(recording, planner.begin(None, "tree", True, _BUDGET), copies))
            ahead = False
        for playing in running:
            playing.outlook.length = context + playing.at
            playing.outlook.copy = playing.copies.guess() if playing.copies else NOTHING
        planner.choose([playing.outlook for playing in running])
        planner.price_ahead([playing.outlook for playing in running])
        trees = planner.tuning.branches > 1
        plans = planner.plan([(p.outlook, NOTHING if ahead else p.guesses(trees)) for p in running])
        run_ahead = planner.stays_plain(plans)
        drafted = [plan for plan in plans if plan.guesses.source == "tree"]
        drafting = machine.drafting([plan.outlook.length for plan in drafted], habits)
        drafting += 0 if ahead else WAIT + habits.idle_after_verdict + habits.extra_seconds * len(drafted)
        read = sum(bool(plan.guesses.tokens) for plan in drafted)
        planning = WAIT + habits.idle_after_draft * read if read else 0.0
        verifying = machine.verifying([Rows(p.rows, p.outlook.length, p.branches) for p in plans], habits)
        total += drafting + planning + verifying
        seen = [part * jitter.lognormvariate(0, _TIMING_NOISE) for part in (drafting, planning, verifying)]
        rounds = [playing.play(plan) for playing, plan in zip(running, plans, strict=True)]
        planner.observe(rounds, PassTiming(seen[0], seen[1], seen[2] if ahead == run_ahead else None))
        running, ahead = [p for p in running if p.at < len(p.recording.tokens) - 1], run_ahead
    return total
