"""Recorded replies played against a cost curve. No model runs, so everything here is simulated."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minicpm_edge.decoding.drafting.copies import CopyIndex
from minicpm_edge.decoding.planning.guesses import NOTHING, Guesses
from minicpm_edge.decoding.planning.scheduler import FixedPolicy, Plan, Policy, Round, Scheduler

# The bytes that a draft reads in a round over those of the target's pass, as the audit counts them for mlx-dspark.
_DRAFT_SHARE = {"4bit": 430 / 1265, "8bit": 564 / 2390, "bf16": 815 / 4498}
# A scheduler sees timings this noisy, though it is charged the true ones.
_TIMING_NOISE = 0.05


@dataclass(frozen=True)
class Machine:
    name: str
    pass_seconds: list[float]  # by rows
    draft_seconds: float


def machines(draft_scale: float = 1.0) -> list[Machine]:
    """Between a curve's points, a straight line. Past its last, rows cost in proportion: the worst case."""
    found = []
    for curve in json.loads(Path(__file__).with_name("cost_curves.json").read_text()):
        rows = np.arange(33)
        seconds = np.interp(rows, curve["rows"], curve["ms"]) * np.maximum(1, rows / curve["rows"][-1]) / 1000
        name = f"{curve['chip']}, {curve['model']}, {curve['weights']}, {curve['kernel']} ({curve['kind']})"
        found.append(Machine(name, seconds.tolist(), seconds[1] * _DRAFT_SHARE[curve["weights"]] * draft_scale))
    return found


class Recording:
    """`trees[i]` and `chains[i]` are the draft's guesses after `tokens[i]`, and `copies[i]` the context's."""

    def __init__(self, recorded: dict[str, Any]) -> None:
        self.prompt_length, self.tokens = len(recorded["prompt"]), list(recorded["tokens"])
        self.trees, self.chains = (
            [
                Guesses("tree", at[kind]["tokens"], at[kind]["parents"], np.array(at[kind]["evidence"]))
                for at in recorded["positions"]
            ]
            for kind in ("tree", "chain")
        )
        index, self.copies = CopyIndex(recorded["prompt"]), []
        for token in self.tokens:
            index.extend([token])
            self.copies.append(index.guess())

    def right_guesses(self, guesses: Guesses, at: int) -> list[int]:
        return [guess for guess, right in guesses.outcomes(self.tokens[at + 1 : at + 33]).items() if right]


class FixedLength(FixedPolicy):
    def __init__(self, guesses: int) -> None:
        super().__init__("tree" if guesses else "plain")
        self._guesses = guesses

    def plan(self, guesses: Guesses, length: int, tokens_left: int) -> Plan:
        return Plan(guesses, range(min(self._guesses, len(guesses.tokens))))


def play(policy: Policy, recordings: list[Recording], machine: Machine, *, trees: bool, copies: bool) -> float:
    """The seconds that a policy takes to write the replies, as the real loop would drive it."""
    jitter, total = random.Random(0), 0.0
    for recording in recordings:
        if isinstance(policy, Scheduler):
            policy.pacing.begin_reply()
        at, ahead = 0, False
        while tokens_left := len(recording.tokens) - 1 - at:
            length, copy = recording.prompt_length + at, recording.copies[at] if copies else NOTHING
            # A policy is not told where the reply ends: only a budget would be known.
            source = policy.choose(copy, length, tokens_left + 64)
            drafted = source == "tree" and not ahead
            guesses = (recording.trees if trees else recording.chains)[at] if drafted else NOTHING
            plan = policy.plan(copy if source == "copy" and not ahead else guesses, length, tokens_left + 64)
            accepted = len(set(recording.right_guesses(plan.guesses, at)) & set(plan.chosen))
            tokens = recording.tokens[at + 1 : at + 2 + accepted]
            seconds = (machine.draft_seconds * drafted, machine.pass_seconds[len(plan.chosen) + 1])
            proposing, verifying = (part * jitter.lognormvariate(0, _TIMING_NOISE) for part in seconds)
            policy.observe(Round(plan, length, tokens, proposing, verifying if ahead == plan.run_ahead else None))
            total, at, ahead = total + sum(seconds), at + len(tokens), plan.run_ahead
    return total


def oracle(recordings: list[Recording], machine: Machine) -> float:
    """The least time possible for one who knows which guesses are right, by dynamic programming."""
    total = 0.0
    for recording in recordings:
        last = len(recording.tokens) - 1
        remaining = [0.0] * (last + 34)
        for at in reversed(range(last)):
            options = [machine.pass_seconds[1] + remaining[at + 1]]
            sources = ((recording.trees[at], machine.draft_seconds), (recording.chains[at], machine.draft_seconds))
            for guesses, cost in (*sources, (recording.copies[at], 0.0)):
                for rows in range(2, len(recording.right_guesses(guesses, at)) + 2):
                    options.append(cost + min(machine.pass_seconds[rows:]) + remaining[at + rows])
            remaining[at] = min(options)
        total += remaining[0]
    return total
