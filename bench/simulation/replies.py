"""Replies with the draft's guesses at every position: recorded ones, and made-up ones from a strong draft."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minicpm_edge.decoding.drafting.tree import Lattice, grow_tree
from minicpm_edge.decoding.planning.calibration import blank_evidence
from minicpm_edge.decoding.planning.guesses import Guesses
from minicpm_edge.measure.benchmark.speculation_tables import MODEL_CARD

_BLOCK, _SPREAD = 7, 2.2
# Where the best token is wrong, the chances of the next ones; the last stands for all that the draft never offers.
_RUNNERS_UP = np.array([0.4, 0.15, 0.07, *[0.038] * 10])


@dataclass(frozen=True)
class Recording:
    """`trees[i]` and `chains[i]` are the draft's guesses after `tokens[i]`."""

    prompt: list[int]
    tokens: list[int]
    trees: list[Guesses]
    chains: list[Guesses]

    @classmethod
    def read(cls, recorded: dict[str, Any]) -> "Recording":
        def guesses(saved: dict[str, Any]) -> Guesses:
            evidence = blank_evidence("tree", len(saved["tokens"]))
            evidence[:, : len(saved["evidence"][0])] = saved["evidence"]
            return Guesses("tree", saved["tokens"], saved["parents"], evidence)

        trees, chains = ([guesses(at[kind]) for at in recorded["positions"]] for kind in ("tree", "chain"))
        return cls(recorded["prompt"], recorded["tokens"], trees, chains)

    def right_guesses(self, guesses: Guesses, at: int) -> list[int]:
        return [guess for guess, right in guesses.outcomes(self.tokens[at + 1 : at + 64]).items() if right]


def skill_for(tokens_a_round: float) -> float:
    """The mean log odds of a guess at which a chain of seven gives that many."""
    skills, spread = np.linspace(-3, 9, 600), np.random.default_rng(0).normal(0, _SPREAD, 4000)
    chances = (1 / (1 + np.exp(-skills[:, None] - spread))).mean(axis=1)
    return float(np.interp(tokens_a_round, (chances[:, None] ** np.arange(_BLOCK + 1)).sum(axis=1), skills))


def made_up(seed: int, skill: float, length: int = 256, honest_from: int = 0) -> Recording:
    """Text that never repeats, and a draft whose odds are true. Before `honest_from` it is always wrong."""
    random = np.random.default_rng(seed)
    tokens, trees, chains = random.integers(100, 10**6, length + _BLOCK).tolist(), [], []
    width = len(_RUNNERS_UP) + 1
    for at in range(length - 1):
        odds = random.normal(skill, _SPREAD, _BLOCK)
        best = 1 / (1 + np.exp(-odds))
        chances = np.concatenate([best[:, None], (1 - best)[:, None] * _RUNNERS_UP], axis=1)
        candidates = np.tile(np.arange(width), (_BLOCK, 1))
        if at >= honest_from:
            right = (random.random((_BLOCK, 1)) > chances.cumsum(axis=1)).sum(axis=1).clip(0, width - 1)
            candidates[np.arange(_BLOCK), right] = tokens[at + 1 : at + 1 + _BLOCK]
        confidence = np.repeat(odds[:, None], width, axis=1)
        lattice = Lattice(candidates, np.log(chances)[:, None].repeat(width, axis=1), confidence)
        trees.append(grow_tree(lattice, 4))
        chains.append(grow_tree(lattice, 1))
    return Recording([0], tokens[:length], trees, chains)


def strong_replies(sampling: str) -> list[Recording]:
    """Three for each kind of text, at the tokens a round of the real draft's model card."""
    skills = [skill_for(rate) for kind, rate in MODEL_CARD[sampling].items() if kind != "all"]
    return [made_up(seed, skill, 192) for seed, skill in enumerate(skills * 3)]
