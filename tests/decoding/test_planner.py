"""The planner with no model: made-up drafts, played against the cost curves of Apple chips."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

from bench.simulation.machine import machines
from bench.simulation.policies import FixedLength
from bench.simulation.replay import together
from bench.simulation.replies import made_up, skill_for
from bench.simulation.runner import play
from minicpm_edge.decoding.drafting.lattice import Lattices, read_lattice
from minicpm_edge.decoding.drafting.prompt_lookup import PromptLookup, RecentReplies
from minicpm_edge.decoding.planning.backoff import Backoff
from minicpm_edge.decoding.planning.calibration import Calibration
from minicpm_edge.decoding.planning.chunked_prefill import Chunk, Chunker, Decoding, Prefilling
from minicpm_edge.decoding.planning.costs import WIDTHS, Costs, PassShape
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.decoding.planning.values import Offer, Speculation, StepTiming
from minicpm_edge.decoding.proposal import NOTHING, Proposal
from tests.pairs import SteadyCosts

# A steep curve, a staircase and a flat one always run.
MACHINES = pytest.mark.parametrize(
    "machine",
    [pytest.param(m, id=m.name, marks=() if n in (5, 8) else pytest.mark.slow) for n, m in enumerate(machines())],
)


@pytest.fixture(scope="module", params=[3, 0], ids=["a strong draft", "a weak draft"])
def replies(request):
    return [made_up(seed, request.param, length=160) for seed in range(8)]


@MACHINES
def test_it_keeps_up_with_the_best_fixed_length_and_with_plain_decoding(replies, machine):
    assert 0.97 * play(Planner(), replies, machine) <= min(
        play(FixedLength(k), replies, machine, lookup=False) for k in (0, 1, 3, 7)
    )


@MACHINES
@pytest.mark.long
def test_together_it_keeps_up_with_plain_batching_and_with_one_at_a_time(replies, machine):
    assert min(min(together(replies, machine, requests)) for requests in (2, 8)) > 0.95


def offer(proposal=NOTHING, tokens_left=100, **learned):
    return Offer(Speculation(**learned), 0, tokens_left, schedule="auto", can_draft=True, proposal=proposal)


def test_plain_batching_is_timed_before_a_middling_draft_is_trusted():
    planner, offers = Planner(), [offer(survival=[0.75, 0.45] + [0.0] * 5)] * 4
    assert set(planner.choose_sources(offers)) == {"none"}
    for _ in range(2):
        planner.costs.observe_pass(4, PassShape(0, 4), 0.01)
    assert "draft" in planner.choose_sources(offers)


@pytest.mark.parametrize(
    ("a_row", "tokens_left", "verified"), [(0.01, 100, 7), (0.3, 100, 4), (0.01, 3, 2), (2, 100, 0)]
)
def test_a_token_is_verified_if_its_survival_pays_for_its_row(a_row, tokens_left, verified):
    """The survivals are 0.8, 0.64, 0.51, 0.41 and so on, and a step usually yields 1.33 tokens."""
    proposal = Proposal("draft", [1] * 7, [logit(0.8)] * 7)
    assert Planner(SteadyCosts(a_row)).decide([offer(proposal, tokens_left)])[0].verified == verified


@pytest.mark.parametrize(("confidence", "source"), [(5, "lookup"), (-1, "draft")])
def test_a_sure_lookup_spares_the_draft(confidence, source):
    assert Planner().choose_sources([offer(Proposal("lookup", [1] * 7, [confidence] * 7))]) == [source]


def test_a_lookup_that_keeps_being_right_is_taken_even_though_it_was_passed_over():
    planner, lookup = Planner(SteadyCosts()), Proposal("lookup", [1] * 7, [-1.0] * 7)
    doubted = offer(lookup)
    assert planner.choose_sources([doubted]) == ["draft"]
    passed_over = doubted._replace(proposal=NOTHING, free=lookup)
    for _ in range(20):
        planner.observe(planner.plan({"only": passed_over}, {}), {"only": [1]}, StepTiming(None, None))
    assert planner.choose_sources([doubted]) == ["lookup"]


@MACHINES
def test_a_confident_draft_that_is_always_wrong_costs_little(machine):
    wrong = [made_up(0, 3, honest_from=1000)]
    assert play(FixedLength(0), wrong, machine) / play(Planner(), wrong, machine) > 0.95
    assert together(wrong * 4, machine, 4)[0] > 0.9


def test_drafting_resumes_when_the_draft_comes_right_again():
    machine = machines()[-1]
    assert (
        play(Planner(), [made_up(0, 4, length=1300, honest_from=300)], machine) / machine.products(1) < 300 + 1000 / 2
    )


def test_the_made_up_draft_gives_the_tokens_a_round_that_it_is_asked_for():
    reply = made_up(0, skill_for(6.05), length=1500)
    rates = [sum(reply.proposals[at].outcomes(reply.tokens[at + 1 :])) + 1 for at in range(1490)]
    assert np.mean(rates) == pytest.approx(6.05, abs=0.35)


def test_a_sure_request_gets_the_rows_and_a_doubtful_one_none():
    sure, doubtful = Planner().decide([offer(made_up(0, skill, 2).proposals[0]) for skill in (12, -12)])
    assert doubtful.verified < 6 <= sure.verified


LONG, SHORT = Prefilling(5000, 0, 512), Prefilling(40, 0, 512)


def chunker_at(row_seconds):
    chunker = Chunker()
    chunker.observe([Chunk(128, 0)], Decoding(), 130 * row_seconds)
    return chunker


def test_a_chunk_alone_is_as_long_as_a_newcomer_can_wait():
    chunker = chunker_at(0.001)
    assert chunker.share([LONG], Decoding()) == [512]
    assert chunker.share([LONG], Decoding(step_seconds=0.0042)) == [128]
    chunker.observe([Chunk(128, 0)], Decoding(), 100)
    assert chunker.share([LONG], Decoding()) == [512]  # One stall is forgiven.
    for _ in range(2):
        chunker.observe([Chunk(128, 0)], Decoding(), 0.256)
    assert chunker.share([LONG], Decoding()) == [384]


@pytest.mark.parametrize(("row_seconds", "rows"), [(0.05, 1), (0.003, 3), (0.001, 10), (0.0002, 31), (0.0001, 95)])
def test_a_chunk_beside_a_reply_takes_about_as_long_as_that_reply_s_own_row(row_seconds, rows):
    assert chunker_at(row_seconds).share([LONG], Decoding(1, 1, step_seconds=0.01)) == [rows]


def test_with_no_plain_step_timed_the_first_pass_stands_in_for_one():
    chunker, one = chunker_at(0.001), Decoding(1, 1)
    assert chunker.share([LONG], one) == [1]
    for rows, seconds in ((1, 0.01), (10, 0.02)):
        chunker.observe([Chunk(rows, 0)], one, seconds)
        assert chunker.share([LONG], one) == [10]


def test_short_prompts_go_first_and_do_not_starve_the_oldest():
    chunker, one = chunker_at(0.001), Decoding(1, 1, step_seconds=0.01)
    assert chunker.share([LONG, SHORT], Decoding()) == [5, 40]
    assert chunker.share([LONG, SHORT], one) == [3, 20]
    assert chunker.share([LONG, SHORT._replace(left=30)], one) == [4, 30]


def test_costs_are_learned_by_rows_and_by_depth_through_drift_and_stalls():
    def true(rows, length):
        return (1 if rows == 1 else 1.4 if rows <= 8 else 2.5) + rows * length / 80_000

    costs, random = Costs(), np.random.default_rng(0)
    for step in range(3000):
        rows, length = int(random.choice(WIDTHS)), int(random.choice([200, 30_000]))
        throttle, stall = 1 + step / 3000, 500 if step % 97 == 0 else 1
        costs.observe_pass(
            rows, PassShape(length), 0.01 * true(rows, length) * throttle * stall * random.lognormal(0, 0.05)
        )
    for length in (200, 30_000):
        expected = [true(rows, length) / true(1, length) for rows in WIDTHS]
        assert costs.passes(WIDTHS, PassShape(length)) == pytest.approx(expected, rel=0.1)


def test_where_narrow_passes_prove_costly_a_wide_one_is_priced_high_before_it_is_tried():
    costs = Costs()
    for rows in (1, 2, 4) * 4:
        costs.observe_pass(rows, PassShape(0), 0.1 * rows)
    assert costs.round(32, PassShape(0)) > 16


def test_calibration_corrects_an_overconfident_source_and_no_other():
    calibration, random, chances = Calibration(), np.random.default_rng(0), []
    for _ in range(1500):
        calibration.learn(Proposal("draft", [1], [2.0]), [1 if random.random() < 0.3 else 2])
        chances.append([calibration.chances(Proposal(source, [1], [2.0]))[0] for source in ("draft", "lookup")])
    assert np.mean(chances[100:], axis=0) == pytest.approx([0.3, 0.88], abs=0.03)


@given(st.lists(st.floats(-4, 8), min_size=14, max_size=14), st.integers(0, 6))
def test_under_rejection_no_later_confidence_decides_whether_a_token_is_verified(logits, token):
    def verified(confidences):
        proposal = Proposal("draft", [1] * 7, confidences, probabilities=object())
        return token < Planner().decide([offer(proposal)])[0].verified

    assert verified(logits[:7]) == verified(logits[: token + 1] + logits[8 + token :])


def test_a_damaged_draft_cannot_poison_the_scheduler():
    lattices = Lattices(mx.arange(28).reshape(7, 4), mx.full((7, 4, 4), mx.nan), mx.full((7, 4), mx.nan), 7)
    assert read_lattice(lattices, 0, None).confidences == [pytest.approx(-8)]


def test_a_lookup_follows_the_longer_match_and_goes_round():
    phrase = list(range(10, 20))
    assert PromptLookup([*phrase, 1, 2, *phrase[-3:], 5, *phrase]).propose().tokens[:3] == [1, 2, 17]
    assert PromptLookup([1, 2, 3, 1, 2, 3]).propose().tokens[:7] == [1, 2, 3, 1, 2, 3, 1]
    assert not PromptLookup([1, 2, 3, 4, 2, 3]).propose().tokens


def test_a_lookup_rejoins_just_after_an_edit_and_finds_recent_replies():
    source = list(range(100, 140))
    index = PromptLookup([*source, 1, *source[:10]])
    assert index.propose().tokens[0] == 110
    index.extend([7, 111])
    assert index.propose().tokens[:3] == [112, 113, 114]
    recent = RecentReplies()
    recent.add(source)
    assert PromptLookup([1, *source[30:35]], recent).propose().tokens == source[35:]


@pytest.mark.parametrize("reply_tokens", [10, 100, 10_000])
@pytest.mark.parametrize(("cost", "right"), [(1.1, False), (2.2, False), (2.2, True)])
def test_probing_a_losing_draft_costs_about_a_hundredth_however_short_the_replies(reply_tokens, cost, right):
    backoff, lost = Backoff(), []
    for token in range(10_000):
        if token % reply_tokens == 0:
            backoff.begin_reply()
        if backoff.pause:
            backoff.undrafted(1)
        else:
            backoff.drafted(1, cost, promising=right)
            lost.append(cost - 1)
    assert 50 < sum(lost) < 120


def test_a_draft_that_has_paid_is_soon_tried_again_after_a_bad_stretch():
    backoff = Backoff()
    for _ in range(50):
        backoff.drafted(6, 3.0, promising=True)
    for _ in range(20):
        backoff.drafted(1, 3.0, promising=False)
    assert 3 < backoff.pause <= 64
