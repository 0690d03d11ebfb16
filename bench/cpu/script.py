"""Weights for a pair that recites a script, with a draft that is right at a set rate.

The script is a run of token ids, so it never repeats. The first `LENGTH` features of the hidden state say which of
them came last, and no layer of the target writes to those features. All other weights are random. So any program does
the same work for this pair as for a trained one.
"""

import math
from functools import cache

import mlx.core as mx
import numpy as np

from bench.simulation.replies import BLOCK, SPREAD
from bench.synthetic import ConfigValues, Fill, random_fill
from minicpm_edge.decoding.drafting.lattice import CANDIDATES

# The script has one passage for each of these rates, in tokens a round when every draft token is verified.
RATES = (5.5, 2.7)
PASSAGE = 192
LENGTH = PASSAGE * len(RATES) + 64
# The draft's layers only tell it which line of the script comes next. Its Markov head then picks the token.
_LINE = 16
# The last features of a Markov embedding hold the confidence. They are a whole group, so that packing keeps it exact.
_CONFIDENCE = 64
# At lower odds, the draft's guess would not reliably be its best candidate.
_LEAST_ODDS = -2.5


def script(config: ConfigValues) -> range:
    return range(config["vocab_size"] // 4, config["vocab_size"] // 4 + LENGTH)


def _tokens_a_round(right: np.ndarray) -> float:
    at = rounds = 0
    while at < len(right):
        at, rounds = at + 1 + int(np.cumprod(right[at : at + BLOCK]).sum()), rounds + 1
    return at / rounds


@cache
def _guesses() -> tuple[np.ndarray, np.ndarray]:
    """For the guess after each token of the script: its log odds, and whether it is right."""
    random, passages = np.random.default_rng(0), []
    for rate in RATES:
        spread, luck = random.normal(0, SPREAD, PASSAGE), random.logistic(size=PASSAGE)
        choices = [np.maximum(skill + spread, _LEAST_ODDS) for skill in np.linspace(-3, 9, 600)]
        odds = min(choices, key=lambda odds: abs(_tokens_a_round(odds > luck) - rate))
        passages.append((odds, odds > luck))
    odds, right = (np.resize(np.concatenate(parts), LENGTH) for parts in zip(*passages, strict=True))
    return odds, right


def target_fill(config: ConfigValues) -> Fill:
    ids, positions = np.array(script(config)), np.arange(LENGTH)

    def fill(name: str, shape: tuple[int, ...]) -> mx.array:
        values = np.array(random_fill(0)(name, shape))
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values[:LENGTH] = 0
        elif name == "model.embed_tokens.weight":
            values[:, :LENGTH] = 0
            values[ids, positions] = 16
        elif name == "lm_head.weight":
            values[:, LENGTH:] = values[ids] = 0
            values[np.roll(ids, -1), positions] = 8
        return mx.array(values)

    return fill


def draft_fill(config: ConfigValues) -> Fill:
    ids, positions, (odds, right) = np.array(script(config)), np.arange(LENGTH), _guesses()
    lines, rank = positions // _LINE, config["markov_rank"] - _CONFIDENCE
    # Each token has a random code. These two values are exact at 4 bits, both in MLX and in llama.cpp.
    codes = np.random.default_rng(1).choice([-8, 7], (LENGTH, rank)) / 7.5

    def fill(name: str, shape: tuple[int, ...]) -> mx.array:
        values = np.array(random_fill(0)(name, shape))
        if name.endswith(("o_proj.weight", "down_proj.weight", "fc.weight")):
            values[:LENGTH] = 0
        # In the first head of the first layer, only the anchor has a value. So every row reads the anchor's line.
        if name == "layers.0.self_attn.v_proj.weight":
            values[: config["head_dim"]] = 0
            values[lines, positions] = 1
        elif name == "layers.0.self_attn.o_proj.weight":
            values[positions, lines] = values[positions, np.maximum(lines - 1, 0)] = 1
        elif name == "norm.weight":
            values /= 1000  # The logits then choose the candidates, and add nothing to their scores.
        elif name == "markov_head.markov_w1.weight":
            guesses = (positions + np.where(right, 1, 2)) % LENGTH
            values[ids, :rank] = codes[guesses] * (odds[:, None] + math.log(CANDIDATES)) / rank
            values[ids, rank:] = odds[:, None]
        elif name == "markov_head.markov_w2.weight":
            values[:, rank:] = 0
            values[ids, :rank] = codes
        elif name.startswith("confidence_head"):
            values[:] = 0
            if name.endswith("weight"):
                values[0, -1] = 1
        return mx.array(values)

    return fill
