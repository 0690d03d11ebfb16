"""The scheduler with no model: made-up drafts, played against the cost curves of Apple chips."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.replay import scheduled_seconds, speedups
from bench.simulation import Recording, machines
from minicpm_edge.decoding.drafting.copies import CopyIndex
from minicpm_edge.decoding.drafting.tree import Lattice, grow_tree
from minicpm_edge.decoding.planning.calibration import Calibration
from minicpm_edge.decoding.planning.costs import WIDTHS, Costs
from minicpm_edge.decoding.planning.guesses import Guesses, chain_parents
from minicpm_edge.decoding.planning.scheduler import Scheduler
from minicpm_edge.decoding.planning.tuning import Tuning

MACHINES = pytest.mark.parametrize("machine", machines(), ids=lambda machine: machine.name)


def recording(seed, skill, length=256, right=lambda at: True):
    """Text that never repeats, and a draft whose log odds of being right are about `skill`."""
    random = np.random.default_rng(seed)
    tokens, positions = random.integers(1, 10**6, length + 7).tolist(), []
    for at in range(length - 1):
        odds = random.normal(skill, 2.2, 7)
        hits = (random.random(7) < 1 / (1 + np.exp(-odds))) & right(at)
        guessed = [token * hit for token, hit in zip(tokens[at + 1 : at + 8], hits.tolist(), strict=True)]
        chain = {"tokens": guessed, "parents": chain_parents(7), "evidence": [[1, 0, x, x, 0] for x in odds]}
        positions.append({"tree": chain, "chain": chain})
    return Recording({"prompt": [0], "tokens": tokens[:length], "positions": positions})


@pytest.fixture(scope="module", params=[3, 0], ids=["a strong draft", "a weak draft"])
def replies(request):
    return [recording(seed, request.param) for seed in range(10)]


@MACHINES
def test_it_keeps_up_with_the_best_fixed_length_and_with_plain_decoding(replies, machine):
    speeds = speedups(replies, machine)
    assert 0.97 * max(speeds["best fixed"], 1) <= speeds["scheduler"] <= speeds["oracle"]


@MACHINES
def test_a_confident_draft_that_is_always_wrong_costs_little(machine):
    seconds = scheduled_seconds([recording(0, 3, right=lambda at: False)], machine, Tuning())
    assert 255 * machine.pass_seconds[1] / seconds > 0.95


def test_drafting_resumes_when_the_draft_comes_right_again():
    machine = machines()[-1]
    seconds = scheduled_seconds([recording(0, 4, length=1300, right=lambda at: at > 300)], machine, Tuning())
    assert seconds / machine.pass_seconds[1] < 300 + 1000 / 2


def test_costs_are_learned_by_rows_and_by_depth_through_drift_and_stalls():
    def true(rows, length):
        return (1 if rows == 1 else 1.4 if rows <= 8 else 2.5) + rows * length / 80_000

    costs, random = Costs(), np.random.default_rng(0)
    for step in range(3000):
        rows, length = int(random.choice(WIDTHS)), int(random.choice([200, 30_000]))
        throttle, stall = 1 + step / 3000, 500 if step % 97 == 0 else 1
        costs.observe_pass(rows, length, 0.01 * true(rows, length) * throttle * stall * random.lognormal(0, 0.05))
    for length in (200, 30_000):
        expected = [true(rows, length) / true(1, length) for rows in WIDTHS]
        assert costs.in_steps(length)[0] == pytest.approx(expected, rel=0.1)


def test_calibration_corrects_an_overconfident_head():
    calibration, random = Calibration("chain"), np.random.default_rng(0)
    for _ in range(1500):
        said = random.normal(1, 2)
        guesses = Guesses("chain", [1], [-1], np.array([[1, said]]))
        calibration.learn(guesses, {0: random.random() < 1 / (1 + np.exp(1 - said / 2))})
    assert calibration.chances(np.array([[1, 2.0], [1, 0.0]])) == pytest.approx([0.5, 0.27], abs=0.08)


@given(st.lists(st.floats(-4, 8), min_size=14, max_size=14), st.integers(0, 6))
def test_under_rejection_no_later_confidence_decides_whether_a_token_is_verified(logits, token):
    def verified(confidences):
        chain = Guesses("chain", [1] * 7, chain_parents(7), np.array([[1, logit] for logit in confidences]))
        return token in Scheduler(Costs(), "chain", Tuning()).plan(chain, 100, 100).chosen

    assert verified(logits[:7]) == verified(logits[: token + 1] + logits[8 + token :])


def test_a_damaged_draft_cannot_poison_the_scheduler():
    nan = np.full((7, 4), np.nan)
    tree = grow_tree(Lattice(np.arange(28).reshape(7, 4), nan, np.full((7, 4, 4), np.inf), nan), branches=4)
    assert np.isfinite(tree.evidence).all()


def test_a_copy_follows_the_longer_match_and_goes_round():
    phrase = list(range(10, 20))
    assert CopyIndex([*phrase, 1, 2, *phrase[-3:], 5, *phrase]).guess().tokens[:3] == [1, 2, 17]
    assert CopyIndex([1, 2, 3, 1, 2, 3]).guess().tokens[:7] == [1, 2, 3, 1, 2, 3, 1]
    assert not CopyIndex([1, 2, 3, 4, 2, 3]).guess().tokens
