"""Many requests in one pass: each writes what it would alone, and none harms another."""

import random

import mlx.core as mx
import pytest

from minicpm_edge import ModelError, Prefill, Stream, Text
from minicpm_edge.benchmark.probes import read_alone
from minicpm_edge.decoding import verifier
from minicpm_edge.decoding.context import Context
from tests.pairs import LETTERS, SteadyCosts, SwingingCosts, after_each_round, at_once, inside, random_pair, use_costs

TOKEN_BYTES = (3 + 1) * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def alone(babbler):
    with babbler.load(cache_bytes=0, max_concurrent=1) as engine:
        yield engine


@pytest.fixture
def passes(monkeypatch):
    """The rows that each request had in each pass."""
    seen, run = [], verifier.run_target

    def counted(feeds):
        seen.append([feed.tokens.size for feed in feeds])
        return run(feeds)

    monkeypatch.setattr(verifier, "run_target", counted)
    return seen


def any_request(pick):
    options = {"seed": pick.randrange(99), "max_tokens": pick.randint(1, 50), "temperature": pick.choice([0, 1])}
    options |= pick.choice([{}, {"top_p": 0.6}, {"top_k": 3}, {"repetition_penalty": 1.3}])
    options |= pick.choice([{}, {}, {"think": True, "think_budget": pick.randint(0, 9)}, {"stop": "ab"}])
    options |= pick.choice([{}, {}, {"schedule": "off"}, {"schedule": "fixed"}])
    if options.get("schedule") == "fixed":
        options["acceptance"] = pick.choice(["coupled", "rejection"])
    return pick.choice(["", "Shared start. " * 5]) + "".join(pick.choices("abc ", k=pick.choice([3, 30, 200]))), options


@pytest.mark.parametrize(
    ("seed", "costs"),
    [(0, SwingingCosts), pytest.param(1, SteadyCosts, marks=pytest.mark.slow)],
)
@pytest.mark.long
def test_with_any_arrivals_and_cancels_each_writes_what_it_would_alone(babbler, alone, passes, seed, costs):
    pick, started = random.Random(seed), []
    with babbler.load(max_concurrent=5) as engine:
        use_costs(engine, costs())
        for _ in range(30):
            prompt, options = any_request(pick)
            started.append((engine.stream(prompt, **options), prompt, options))
            for _ in range(pick.choice([0, 0, 1, 6])):
                inside(engine, lambda scheduler: None)
            if pick.random() < 0.2:
                pick.choice(started)[0].cancel()
        replies = [stream.wait() for stream, _, _ in started]
    assert max(map(len, passes)) == 5
    for reply, (_, prompt, options) in zip(replies, started, strict=True):
        expected = alone.generate(prompt, **options).tokens
        assert reply.tokens == (expected[: len(reply.tokens)] if reply.finish_reason == "cancelled" else expected)
    assert 15 < sum(reply.finish_reason != "cancelled" for reply in replies) < 30


@pytest.mark.long
def test_batching_costs_a_request_none_of_its_drafts_acceptance(engine, alone):
    asks = [
        (f"Ask {n}" * n, {"schedule": "fixed", "max_tokens": 60, "temperature": n % 2, "seed": n}) for n in range(1, 5)
    ]
    together = [stream.wait().stats.accepted_tokens for stream in at_once(engine, asks)]
    assert together == [alone.generate(prompt, **options).stats.accepted_tokens for prompt, options in asks]
    assert sum(together)


def test_those_without_a_slot_wait_in_order(babbler, passes):
    with babbler.load(max_concurrent=2) as engine:
        streams = at_once(engine, [([20 + n], {"max_tokens": 10 + n, "schedule": "off"}) for n in range(6)])
        waits = [stream.wait().stats.queued_seconds for stream in streams]
    assert (max(map(len, passes)), waits[1:]) == (2, sorted(waits[1:]))


def test_a_short_answer_overtakes_a_long_reply_and_a_long_prompt(engine):
    with engine.stream("Go") as writing, engine.stream([20 + n % 50 for n in range(30_000)]) as reading:
        assert len(engine.generate("Quick", max_tokens=8).tokens) == 8
        assert writing.reply is reading.reply is None
    assert bool(writing.reply.tokens)
    assert reading.reply.tokens == []


def test_a_common_prefix_is_read_once(engine, alone, passes):
    shared, options = random.Random(0).choices(LETTERS, k=400), {"max_tokens": 1}
    asks = [([*shared, 30 + n, 40], options) for n in range(6)]
    replies = list(map(Stream.wait, at_once(engine, asks)))
    assert sum(map(sum, passes)) == 400 + 6 * 2
    assert [reply.tokens for reply in replies] == [alone.generate(prompt, **options).tokens for prompt, _ in asks]


@pytest.mark.long
def test_those_that_outgrow_the_memory_are_preempted_newest_first_and_go_on(babbler, alone, monkeypatch):
    asks = [
        ([20 + n] * 180, {"max_tokens": 90, "temperature": 1, "seed": n, "repetition_penalty": 1.2}) for n in range(3)
    ]
    with babbler.load(max_context=700, cache_bytes=0) as engine:
        seen, admission = [], inside(engine, lambda scheduler: scheduler.admission)

        def note_running():
            running = admission.running
            seen.append(([g.prepared.seed for g in running], sum(g.sequence.context.nbytes for g in running)))

        after_each_round(monkeypatch, note_running)
        replies = list(map(Stream.wait, at_once(engine, asks)))
    assert max(used for _, used in seen) <= 768 * TOKEN_BYTES
    running = [seeds for seeds, _ in seen]
    assert running.index([0, 1, 2]) < running.index([0]) < running.index([2])
    assert [reply.tokens for reply in replies] == [alone.generate(prompt, **o).tokens for prompt, o in asks]


def test_a_pass_that_one_request_breaks_fails_that_one_alone(engine, alone, monkeypatch):
    run = verifier.run_target

    def fragile(feeds):
        if any(feed.context.tokens[:1] == [66] and feed.context.length > 9 for feed in feeds):
            raise MemoryError
        return run(feeds)

    monkeypatch.setattr(verifier, "run_target", fragile)
    good, bad, other = at_once(engine, [([token], {"max_tokens": 40}) for token in (65, 66, 67)])
    with pytest.raises(ModelError, match="MemoryError"):
        bad.wait()
    assert [good.wait().tokens, other.wait().tokens] == [alone.generate([t], max_tokens=40).tokens for t in (65, 67)]


def test_two_engines_take_turns(babbler, engine):
    with engine.stream("Go") as endless:
        events = iter(endless)
        next(event for event in events if isinstance(event, Text))
        with babbler.load() as other:
            assert len(other.generate("Hi", max_tokens=5).tokens) == 5
        assert endless.reply is None


def test_several_at_once_on_packed_16_bit_weights(tmp_path, passes, mlx_kernels):
    with random_pair(tmp_path, quantization={"group_size": 64, "bits": 4}).load(precision="native") as engine:
        use_costs(engine, SwingingCosts())
        asks = [(f"Ask {n}", {"max_tokens": 30, "temperature": n % 2, "top_p": 0.9}) for n in range(4)]
        events = list(map(list, at_once(engine, asks)))
        dtypes = inside(engine, lambda scheduler: {b.dtype for c in scheduler.models.pool.idle for b in c.buffers})
    assert [type(own[0]) for own in events] == [Prefill] * 4
    assert [len(own[-1].reply.tokens) for own in events] == [30] * 4
    assert (max(map(len, passes)), dtypes) == (4, {mx.bfloat16})


def test_growing_a_long_cache_waits_twice_and_keeps_its_rows(engine, monkeypatch):
    def grow(scheduler):
        context, waits = Context(scheduler.models.target, scheduler.models.draft), []
        read_alone(context, [20 + n % 9 for n in range(2300)])
        before, wait = mx.array(context.buffers[0]), mx.eval
        with monkeypatch.context() as patched:
            patched.setattr(mx, "eval", lambda arrays: waits.append(len(arrays)) or wait(arrays))
            context.reserve(2400)
        return waits, mx.array_equal(before, context.buffers[0][:, :, :2304]).item()

    waits, is_intact = inside(engine, grow)
    assert waits == [3, 3]
    assert is_intact
