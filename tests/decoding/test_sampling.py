"""Both acceptance rules sample the target's filtered distribution."""

import itertools
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.utils import load_model
from scipy.stats import chisquare

from minicpm_edge import Stream
from minicpm_edge.decoding import verifier
from minicpm_edge.decoding.sampling.noise import Noise
from minicpm_edge.decoding.sampling.rejection import accept_or_redraw, filtered_probabilities
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.options import Sampling
from tests.pairs import SteadyCosts, at_once, use_costs

PROMPT, LENGTH, DRAWS = [20, 30, 40], 4, 2400
SETTINGS = Sampling(temperature=1.5, top_p=0.8, top_k=5, min_p=0.05, repetition_penalty=1.3)


def by_the_book(logits, settings, seen=()):
    """The penalty, temperature, top-k, top-p and min-p in that order, written the slow way."""
    scores = np.array(logits, np.float64)
    for token in set(seen):
        scores[token] *= 1 / settings.repetition_penalty if scores[token] > 0 else settings.repetition_penalty
    p = np.exp((scores - scores.max()) / settings.temperature)
    if settings.top_k:
        p[p < np.sort(p)[-settings.top_k]] = 0
    p /= p.sum()
    p = np.array([chance if p[p > chance].sum() < settings.top_p else 0 for chance in p])
    p[p < settings.min_p * p.max()] = 0
    return p / p.sum()


@given(
    st.integers(0, 2**32),
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 1.0, 3.0]),
        top_p=st.sampled_from([1e-6, 0.3, 0.95, 1.0]),
        top_k=st.sampled_from([0, 1, 7]),
        min_p=st.sampled_from([0.0, 0.2, 1.0]),
        repetition_penalty=st.sampled_from([1.0, 1.5]),
    ),
)
def test_the_sort_free_choice_equals_the_sorted_one(seed, settings):
    logits = np.random.default_rng(seed).normal(0, 2, 50).astype(np.float32)
    seen = [int(logits.argmax()), int(logits.argmin()), 3]
    p, noise = by_the_book(logits, settings, seen), np.array(Noise(MlxKernels(), seed, 50).rows(9, 1))[0]
    rows = mx.array(logits)[None]
    assert np.allclose(filtered_probabilities(Sampler(MlxKernels(), settings, seed, 50, seen), rows)[0], p, atol=1e-5)
    with np.errstate(divide="ignore"):
        assert Sampler(MlxKernels(), settings, seed, 50, seen).choose(rows, 9).token(0) == (np.log(p) + noise).argmax()


def test_noise_depends_on_the_position_and_not_on_how_it_is_asked_for():
    whole = Noise(MlxKernels(), 1, 16).rows(3, 30)
    assert all(mx.array_equal(Noise(MlxKernels(), 1, 16).rows(3 + at, 1)[0], whole[at]) for at in range(30))
    assert len({tuple(row) for row in whole.tolist()}) == 30


def test_rejection_redraws_from_what_the_draft_left_over():
    """The draft proposes token 0 too often, so no rejection may give it back."""
    p, q = np.array([0.4, 0.4, 0.2]), np.array([0.8, 0.1, 0.1])
    logits, random, seen = mx.array(np.log([p, p])), np.random.default_rng(0), np.zeros(3)
    for seed in range(1000):
        sampler = Sampler(MlxKernels(), Sampling(temperature=1), seed, 3, rejection=True)
        seen[accept_or_redraw(sampler, logits, 5, [int(random.choice(3, p=q))], mx.array(q[None])).token(0)] += 1
    assert chisquare(seen, 1000 * p).pvalue > 1e-3


@pytest.fixture(scope="module")
def exact(babbler):
    """The chance of every possible reply, from mlx-lm's logits."""
    model = load_model(babbler.target)[0]
    model.set_dtype(mx.float32)
    chances = {(): 1.0}
    for _ in range(LENGTH):
        logits = np.array(model(mx.array([PROMPT + list(reply) for reply in chances]))[:, -1])
        chances = {
            (*reply, token): chance * p
            for (reply, chance), row in zip(chances.items(), logits, strict=True)
            for token, p in enumerate(by_the_book(row, SETTINGS, reply))
            if p
        }
    return chances


def fit(engine, exact, acceptance, draws):
    """The least p-value over each pair of neighbouring positions, and the replies' stats."""
    use_costs(engine, SteadyCosts(a_draft=0))
    options = vars(SETTINGS) | {"max_tokens": LENGTH, "acceptance": acceptance}
    replies = list(map(Stream.wait, at_once(engine, [(PROMPT, options | {"seed": seed}) for seed in range(draws)])))
    p_values = []
    for first, second in itertools.pairwise(range(LENGTH)):
        expected, seen = Counter(), Counter((reply.tokens[first], reply.tokens[second]) for reply in replies)
        for reply, chance in exact.items():
            expected[reply[first], reply[second]] += chance * draws
        common = [cell for cell, count in expected.items() if count >= 5]
        counts = [[table[cell] for cell in common] for table in (seen, expected)]
        if draws - sum(counts[1]) > 1e-6:
            counts = [[*row, draws - sum(row)] for row in counts]
        p_values.append(chisquare(*counts).pvalue)
    return min(p_values), replies


@pytest.mark.parametrize("draws", [200, pytest.param(DRAWS, marks=pytest.mark.slow)])
@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
@pytest.mark.long
def test_the_scheduler_keeps_the_distribution(engine, exact, acceptance, draws):
    p_value, replies = fit(engine, exact, acceptance, draws)
    assert p_value > 1e-3
    assert all(tuple(reply.tokens) in exact for reply in replies)
    accepted, drafted = (sum(getattr(r.stats, name) for r in replies) for name in ("accepted_tokens", "drafted_tokens"))
    assert draws / 4 < accepted < drafted
    assert len({reply.stats.drafted_tokens for reply in replies}) > 1


@pytest.mark.slow
def test_that_test_catches_rejection_that_accepts_too_readily(engine, exact, monkeypatch):
    honest = verifier.accept_or_redraw

    def lenient(sampler, logits, position, tokens, q):
        return honest(sampler, logits, position, tokens, q * 0)

    monkeypatch.setattr(verifier, "accept_or_redraw", lenient)
    assert fit(engine, exact, "rejection", DRAWS)[0] < 1e-4


@pytest.mark.slow
def test_that_test_catches_coupling_with_weakened_noise(engine, exact, monkeypatch):
    honest = Noise.rows
    monkeypatch.setattr(Noise, "rows", lambda *arguments: honest(*arguments) * 0.6)
    assert fit(engine, exact, "coupled", DRAWS // 4)[0] < 1e-4
