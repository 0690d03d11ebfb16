"""Replies with the draft's proposal at every position: recorded ones, and made-up ones from a strong draft."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minicpm_edge.benchmark.speculation_tables import MODEL_CARD
from minicpm_edge.decoding.drafting.lattice import draft_confidence
from minicpm_edge.decoding.proposal import Proposal

BLOCK, SPREAD = 7, 2.2


@dataclass(frozen=True)
class Recording:
    prompt: list[int]
    tokens: list[int]
    proposals: list[Proposal]  # after each of the tokens

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "Recording":
        return cls(saved["prompt"], saved["tokens"], [Proposal("draft", *pair) for pair in saved["proposals"]])


def skill_for(tokens_a_round: float) -> float:
    """The mean log odds of a draft token at which a chain of seven gives that many."""
    skills, spread = np.linspace(-3, 9, 600), np.random.default_rng(0).normal(0, SPREAD, 4000)
    chances = (1 / (1 + np.exp(-skills[:, None] - spread))).mean(axis=1)
    return float(np.interp(tokens_a_round, (chances[:, None] ** np.arange(BLOCK + 1)).sum(axis=1), skills))


def made_up(seed: int, skill: float, length: int = 256, honest_from: int = 0) -> Recording:
    """Text that never repeats, and a draft whose odds are true. Before `honest_from` it is always wrong."""
    random = np.random.default_rng(seed)
    tokens, proposals = random.integers(100, 10**6, length + BLOCK).tolist(), []
    for at in range(length - 1):
        odds = random.normal(skill, SPREAD, BLOCK)
        right = (random.random((BLOCK, 1))[:, 0] <= 1 / (1 + np.exp(-odds))) & (at >= honest_from)
        proposed = np.where(right, tokens[at + 1 : at + 1 + BLOCK], 0).tolist()
        proposals.append(Proposal("draft", proposed, [draft_confidence(own, own) for own in odds.tolist()]))
    return Recording([0], tokens[:length], proposals)


def strong_replies(sampling: str) -> list[Recording]:
    """Three for each kind of text, at the tokens a round of the real draft's model card."""
    skills = [skill_for(rate) for kind, rate in MODEL_CARD[sampling].items() if kind != "all"]
    return [made_up(seed, skill, 192) for seed, skill in enumerate(skills * 3)]


def middling_replies() -> list[Recording]:
    """At the tokens a round that others have measured for the real draft on long prompts and on tool calls."""
    return [made_up(seed, skill_for(2.7), 192) for seed in range(9)]
