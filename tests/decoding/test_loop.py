"""Where a reply ends, and that no schedule changes its text."""

import threading
from statistics import mean

import mlx.core as mx
import pytest

from minicpm_edge import Round, Stream
from minicpm_edge.benchmark.probes import read_alone
from minicpm_edge.benchmark.workloads import built_in
from minicpm_edge.decoding import verifier
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.mlx_ops import nucleus
from minicpm_edge.models.draft import Draft
from minicpm_edge.runtime.generation import Generation
from tests.pairs import (
    END,
    FLOAT32_TOLERANCE,
    SteadyCosts,
    SwingingCosts,
    after_each_round,
    at_once,
    edit_json,
    empty_caches,
    inside,
    run_draft,
    traced,
    use_costs,
    words,
)

SCHEDULES = ("auto", "fixed", "off")
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.2, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2},
]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_one_seed_gives_one_text(engine, sampling):
    def write(schedule):
        return engine.generate("Hello", max_tokens=150, seed=5, schedule=schedule, **sampling)

    plain = write("off")
    assert plain.stats.drafted_tokens == 0
    assert write("auto").tokens == write("fixed").tokens == plain.tokens
    use_costs(engine, SwingingCosts())
    empty_caches(engine)
    reply, rounds = traced(engine, "Hello", max_tokens=150, seed=5, **sampling)
    assert reply.tokens == plain.tokens
    assert {played.source for played in rounds} == {"none", "lookup", "draft"}
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens


def test_after_lookups_pauses_and_a_rewind_the_draft_sees_what_a_prefill_gives_it(engine):
    def drafts_agree(runtime):
        (played,) = runtime.models.pool.idle
        prefilled = Context(runtime.models.target, runtime.models.draft)
        read_alone(prefilled, played.tokens)
        return mx.allclose(*(run_draft([c], [20], [None]) for c in (played, prefilled)), atol=FLOAT32_TOLERANCE).item()

    use_costs(engine, SwingingCosts())
    chat = engine.chat()
    chat.send("Hello", max_tokens=100, temperature=1, seed=1)
    assert inside(engine, drafts_agree)
    assert chat.retry(max_tokens=100, temperature=1, seed=2).stats.cached_tokens
    assert inside(engine, drafts_agree)


def test_rows_that_top_p_leaves_unresolved_are_finished_the_same_way(engine, monkeypatch):
    options = {"max_tokens": 80, "seed": 2, "temperature": 2, "top_p": 0.4}
    expected = engine.generate("Hello", schedule="off", **options).tokens
    monkeypatch.setattr(nucleus, "_MAX_TRIES", 1)
    for schedule in SCHEDULES:
        assert engine.generate("Hello", schedule=schedule, **options).tokens == expected


@pytest.mark.slow
def test_the_demo_pair_answers_alike_under_every_schedule(demo):
    for sampling in ({}, {"temperature": 1, "top_p": 0.95, "seed": 1}):
        replies = [
            demo.generate("What is the capital of France?", max_tokens=12, schedule=s, **sampling) for s in SCHEDULES
        ]
        assert len({reply.text for reply in replies}) == 1
        assert "Paris" in replies[0].text
        assert replies[1].stats.accepted_tokens
    assert demo.info.demo
    assert "demo" in demo.info.notices[0]


@pytest.mark.parametrize("length", range(1, 10))
def test_the_end_of_turn_at_each_slot_of_a_block(scripted, length):
    with scripted(words(length)).load() as engine:
        for schedule in SCHEDULES:
            empty_caches(engine)
            reply = engine.generate("Go", schedule=schedule)
            assert (reply.text, reply.finish_reason, reply.tokens[-1]) == ("".join(words(length)), "stop", END)
            assert len(reply.tokens) == reply.stats.completion_tokens == length + 1
            (context,) = inside(engine, lambda runtime: list(runtime.models.pool.idle))
            assert context.length == reply.stats.prompt_tokens + length
            assert context.draft_length == (0 if schedule == "off" else context.length)
            if schedule == "fixed":
                assert reply.stats.rounds == (1 if length <= 8 else 2)
                assert reply.stats.accepted_tokens == length - reply.stats.rounds


def test_a_perfect_draft_gives_exactly_max_tokens(scripted):
    with scripted(words(40)).load() as engine:
        for schedule in SCHEDULES:
            for budget in range(1, 18):
                reply = engine.generate("Go", max_tokens=budget, schedule=schedule)
                assert (reply.text, len(reply.tokens), reply.finish_reason) == (
                    "".join(words(budget)),
                    budget,
                    "length",
                )
        stats = engine.generate("Go", max_tokens=17, schedule="fixed").stats
        assert (stats.rounds, stats.tokens_per_round, stats.drafted_tokens, stats.accepted_tokens) == (2, 8, 14, 14)


@pytest.mark.parametrize(("budget", "count", "reason"), [(3, 3, "length"), (5, 4, "stop"), (7, 4, "stop")])
def test_of_a_stop_string_and_the_budget_in_one_block_the_earlier_wins(scripted, budget, count, reason):
    with scripted(words(20)).load() as engine:
        reply = engine.generate("Go", max_tokens=budget, stop="w4", schedule="fixed")
    assert (reply.text, reply.finish_reason, len(reply.tokens)) == ("".join(words(count)), reason, min(budget, 5))


def test_a_draft_that_is_always_wrong_is_paused_and_retried(scripted):
    with scripted(words(300), draft="wrong").load() as engine:
        use_costs(engine, SteadyCosts())
        reply, rounds = traced(engine, "Go")
    sources = [played.source for played in rounds]
    assert reply.text == "".join(words(300))
    assert (reply.stats.accepted_tokens, reply.stats.tokens_per_round) == (0, 1)
    assert reply.stats.drafted_tokens < 300
    assert sources.count("draft") < 60
    assert "draft" in sources[200:]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("length", [3, 50], ids=["in the same block", "fifty tokens back"])
def test_the_penalty_reaches_a_phrase(scripted, schedule, length):
    with scripted(words(length), cycle_from=1).load() as engine:
        assert engine.generate("Go", max_tokens=120, schedule=schedule).finish_reason == "length"
        reply = engine.generate("Go", max_tokens=120, schedule=schedule, repetition_penalty=1.2)
    assert reply.text == "".join(words(length))


@pytest.mark.slow
def test_a_reply_may_run_past_the_drafts_own_context(babbler, tmp_path):
    pair = babbler.copy(tmp_path)
    edit_json(pair.draft / "config.json", max_position_embeddings=16)
    with pair.load() as engine:
        plain, *others = (engine.generate("Hi", max_tokens=300, schedule=s).tokens for s in reversed(SCHEDULES))
    assert others == [plain, plain]


def test_seeds_from_another_thread(engine):
    replies = []

    def ask():
        replies.extend(engine.generate("Hi", max_tokens=30, temperature=1, seed=seed) for seed in (1, 2, 1, None, None))

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    assert replies[0].tokens == replies[2].tokens != replies[1].tokens
    assert replies[3].stats.seed != replies[4].stats.seed
    assert engine.generate("Hi", max_tokens=30, temperature=1, seed=replies[3].stats.seed).tokens == replies[3].tokens


def test_prompt_lookup_needs_no_draft(scripted):
    with scripted(words(10), cycle_from=0).load(draft="none") as engine:
        use_costs(engine, SteadyCosts())
        reply = engine.generate("Go", max_tokens=200)
        assert engine.info.notices == ()
    assert reply.text == "".join(words(10)) * 20
    assert reply.stats.accepted_tokens > 100


@pytest.mark.long
def test_auto_drafts_well_on_the_demo_pair(demo):
    """No other test fails when the lattice is crippled, since the text stays right."""
    use_costs(demo, SteadyCosts(a_row=0, a_draft=0))
    rounds = [played for n in (1, 5) for played in traced(demo, built_in()[n].messages, max_tokens=40)[1]]
    use_costs(demo)
    assert mean(len(played.written) for played in rounds if played.source == "draft") > 1.9


def test_a_trace_tells_each_round(scripted):
    with scripted(words(12)).load() as engine:
        reply, (first, second) = traced(engine, "Go", schedule="fixed", stop="w10")
        assert not any(isinstance(event, Round) for event in engine.stream("Go"))
    assert (first.source, first.proposed, first.written) == ("draft", words(8)[1:], words(9)[1:])
    assert (first.verified, first.accepted, first.reason) == (7, 7, "the schedule is fixed")
    assert first.chances == pytest.approx([0.98] * 7, abs=0.01)
    assert (second.accepted, second.written, reply.stats.accepted_tokens) == (2, ["w9 ", "w10 "], 9)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.long
def test_tokens_that_the_writer_refuses_leave_no_trace(engine, monkeypatch, schedule):
    """The reasoning's budget ends inside a round, and the reply goes on from there."""
    options = {"think": True, "frequency_penalty": 2, "repetition_penalty": 1.5, "temperature": 0, "max_tokens": 50}
    left, stop = [], Generation.stop
    monkeypatch.setattr(Generation, "stop", lambda self: (left.append(self.sequence), stop(self))[1])
    use_costs(engine, SteadyCosts(a_row=0, a_draft=0))
    for budget in range(3, 30, 2):
        reply = engine.generate("Go", think_budget=budget, schedule=schedule, **options)
        assert reply.tokens == engine.generate("Go", think_budget=budget, schedule="off", **options).tokens
        sequence = inside(engine, lambda _: left[-2])
        assert (sequence.context.tokens + sequence.pending)[reply.stats.prompt_tokens :] == reply.tokens


def test_the_penalties_count_only_the_tokens_that_stand(scripted, monkeypatch):
    seen, note = [], Sampler.note
    monkeypatch.setattr(Sampler, "note", lambda self, token: (seen.append(token), note(self, token)))
    with scripted(words(12)).load() as engine:
        reply, rounds = traced(engine, "Go", think=True, think_budget=3, schedule="fixed", max_tokens=20)
    assert (rounds[0].verified, len(rounds[0].written)) == (7, 2)
    assert seen == reply.tokens
    # The four tokens that close the reasoning are plain steps, and then the draft is back at once.
    assert [played.source for played in rounds[:6]] == ["draft", *["none"] * 4, "draft"]


@pytest.mark.parametrize(("schedule", "draft"), [("off", "right"), ("auto", "wrong")])
def test_plain_steps_start_before_the_last_token_is_read(scripted, monkeypatch, schedule, draft):
    ahead, run = [], verifier.run_target
    monkeypatch.setattr(verifier, "run_target", lambda feeds: (ahead.append(feeds[0].skip), run(feeds))[1])
    with scripted(words(150), draft=draft).load() as engine:
        use_costs(engine, SteadyCosts(a_draft=1))
        assert engine.generate("Go", schedule=schedule).text == "".join(words(150))
    assert sum(ahead) > 120
    assert len(ahead) <= 152  # No pass is thrown away, but the one that follows the end of the turn.


def test_the_next_draft_is_running_while_the_planner_learns(engine, monkeypatch):
    calls, start = [], Draft.__call__
    monkeypatch.setattr(Draft, "__call__", lambda *given: (calls.append("draft"), start(*given))[1])
    after_each_round(monkeypatch, lambda: calls.append("round"))
    engine.generate("Go", schedule="fixed", max_tokens=30)
    assert calls[:5] == ["draft", "draft", "round", "draft", "round"]


def test_a_pass_that_also_prefills_is_not_taken_for_the_cost_of_a_round(engine, monkeypatch):
    class Noting(SteadyCosts):
        def observe_pass(self, rows, shape, seconds):
            timed.append(passes[-1])

    passes, timed, run = [], [], verifier.run_target
    monkeypatch.setattr(verifier, "run_target", lambda feeds: (passes.append(len(feeds)), run(feeds))[1])
    use_costs(engine, Noting(a_row=0, a_draft=0))
    list(map(Stream.wait, at_once(engine, [("Go", {"max_tokens": 300}), ([20] * 2000, {"max_tokens": 1})])))
    assert passes.count(2) > 2
    assert set(timed) == {1}


@pytest.mark.parametrize(("schedule", "rows"), [("auto", 4096), ("fixed", 4200)])
def test_the_draft_attends_to_a_window_unless_the_schedule_is_the_references(scripted, monkeypatch, schedule, rows):
    seen, propose = [], Draft.__call__

    def watched(draft, anchors, segments):
        seen.extend(segment.start - segment.first for segment in segments)
        return propose(draft, anchors, segments)

    monkeypatch.setattr(Draft, "__call__", watched)
    with scripted(words(9)).load(precision="native") as engine:
        use_costs(engine, SteadyCosts())
        engine.generate([20] * 4200, schedule=schedule)
    assert seen[0] == rows


@pytest.mark.parametrize("window", [1, 3, 20])
def test_a_penalty_counts_only_its_window_whatever_is_drafted(engine, window):
    asking = {"max_tokens": 40, "repetition_penalty": 2, "frequency_penalty": 1, "repetition_window": window}
    plain = engine.generate("Go", schedule="off", **asking).tokens
    assert engine.generate("Go", schedule="fixed", **asking).tokens == plain
    unlimited = engine.generate("Go", schedule="off", **asking | {"repetition_window": None}).tokens
    assert plain != unlimited
    assert plain[: window + 1] == unlimited[: window + 1]


def test_a_newcomer_joins_while_plain_steps_run_ahead(engine):
    with engine.stream("Go", schedule="off", max_tokens=1500) as first:
        events = iter(first)
        for _ in range(10):
            next(events)
        engine.generate("Me too", schedule="off", max_tokens=2)
        assert first.reply is None
