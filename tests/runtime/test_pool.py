"""Cache reuse never changes a reply, and stays within its budget."""

import random

import numpy as np
import pytest

from minicpm_edge import ContextError, Text
from tests.pairs import LETTERS, inside

SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 12}
TOKEN_BYTES = (3 + 1) * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def cold(babbler):
    with babbler.load(cache_bytes=0) as engine:
        yield engine


def test_the_same_prompt_twice_recomputes_one_token(engine):
    first, second = (engine.generate("Hello", **SAMPLED) for _ in range(2))
    assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, first.stats.prompt_tokens - 1)
    assert first.tokens == second.tokens


@pytest.mark.parametrize("shared", [255, 256, 257])
def test_prompts_that_part_at_a_step_of_the_cache(engine, cold, shared):
    common = random.Random(shared).choices(LETTERS, k=shared)
    prompts = [common + [token] * 5 for token in (30, 31, 30)]
    replies = [engine.generate(prompt, **SAMPLED) for prompt in prompts]
    assert [reply.stats.cached_tokens for reply in replies] == [0, shared, shared + 4]
    assert [reply.tokens for reply in replies] == [cold.generate(prompt, **SAMPLED).tokens for prompt in prompts]


@pytest.mark.long
def test_ten_turns_of_two_chats_prefill_only_what_is_new_and_draft_as_when_cold(engine, cold):
    chats, held = [engine.chat(system="Be brief. " * 20) for _ in range(2)], [0, 0]
    for turn in range(10):
        for index, chat in enumerate(chats):
            reply = chat.send(f"{index} asks {turn}", schedule="fixed", **SAMPLED)
            fresh = cold.generate(chat.messages[:-1], schedule="fixed", **SAMPLED)
            assert (reply.tokens, reply.stats.accepted_tokens) == (fresh.tokens, fresh.stats.accepted_tokens)
            assert reply.stats.cached_tokens >= max(held[index] - 1, 200 if index else 0)
            held[index] = reply.stats.prompt_tokens + reply.stats.completion_tokens


def test_the_draft_catches_up_after_turns_without_it(engine, cold):
    chat = engine.chat()
    for schedule in ("fixed", "off", "fixed"):
        reply = chat.send("More", schedule=schedule, **SAMPLED | {"max_tokens": 60})
    fresh = cold.generate(chat.messages[:-1], schedule="fixed", **SAMPLED | {"max_tokens": 60})
    assert (reply.tokens, reply.stats.accepted_tokens) == (fresh.tokens, fresh.stats.accepted_tokens)
    assert reply.stats.cached_tokens > 60


def test_a_reply_keeps_the_ids_that_it_was_written_in(scripted):
    with scripted(["one ", "two"]).load() as engine:
        chat = engine.chat()
        first, second = chat.send("Go"), chat.send("Again")
    # The script's tokens spell the same text as the bytes that it is encoded into.
    assert (second.stats.cached_tokens, second.text) == (first.stats.prompt_tokens + 2, "one two")


def test_editing_and_retrying_rewind(engine):
    chat = engine.chat()
    first, second = chat.send("One", **SAMPLED), chat.send("Two", **SAMPLED)
    assert chat.retry(**SAMPLED).stats.cached_tokens == second.stats.prompt_tokens - 1
    chat.messages[2]["content"] = "Deux"
    assert first.stats.prompt_tokens < chat.retry(**SAMPLED).stats.cached_tokens < second.stats.prompt_tokens - 1
    assert inside(engine, lambda runtime: len(runtime.models.pool.idle)) == 1


def test_rounds_and_rewinds_write_the_cache_in_place(engine):
    def addresses(runtime):
        (context,) = runtime.models.pool.idle
        return [np.asarray(buffer).ctypes.data for buffer in context.buffers]

    chat = engine.chat()
    chat.send("One", **SAMPLED)
    before = inside(engine, addresses)
    for schedule in ("fixed", "auto", "off"):
        chat.retry(schedule=schedule, **SAMPLED | {"max_tokens": 100})
        assert inside(engine, addresses) == before


def test_the_least_recently_used_chat_goes_first(babbler):
    with babbler.load(cache_bytes=2 * 256 * TOKEN_BYTES) as engine:
        a, b, c = (engine.chat(system=letter * 60) for letter in "abc")
        warm = [chat.send("Hi", max_tokens=2).stats.cached_tokens > 60 for chat in (a, b, a, c, a, b)]
        assert warm == [False, False, True, False, True, False]
        assert inside(engine, lambda runtime: runtime.models.pool.nbytes) == 2 * 256 * TOKEN_BYTES


@pytest.mark.long
def test_a_chat_without_end_drops_whole_old_turns_in_large_steps(babbler):
    with babbler.load(max_context=1000) as engine:
        chat = engine.chat(system="Keep me. " * 5)
        replies = [chat.send(f"Question {turn}", **SAMPLED) for turn in range(60)]
        (context,) = inside(engine, lambda runtime: list(runtime.models.pool.idle))
        prompt = engine._session.prompter.tokenizer.decode(context.tokens)
        assert prompt.startswith(f"<s><|im_start|>system\n{'Keep me. ' * 5}<|im_end|>\n<|im_start|>user\nQuestion ")
        assert "Question 59" in prompt
        assert (len(chat.messages), replies[0].notices) == (121, [])
        assert "left out" in replies[-1].notices[0]
        assert all(len(reply.tokens) == 12 and reply.stats.prompt_tokens <= 988 for reply in replies)
        assert sum(reply.stats.cached_tokens < reply.stats.prompt_tokens - 80 for reply in replies) <= 60 / 5
        with pytest.raises(ContextError, match=r"has 2,0\d\d tokens, and the context holds 1,000"):
            chat.send("x" * 2000)
        with pytest.raises(ContextError, match=r"10,000,\d+ characters"):
            chat.send("x" * 10_000_000)
        assert len(chat.messages) == 121
        reply = engine.generate([20] * 995)
        assert (len(reply.tokens), reply.finish_reason) == (5, "length")


@pytest.mark.parametrize("seed", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1))])
def test_any_mix_of_actions_gives_the_replies_of_a_cold_run(babbler, cold, seed):
    pick = random.Random(seed)
    with babbler.load(cache_bytes=3 * 256 * TOKEN_BYTES) as engine:
        chats, finished = [engine.chat(system=system) for system in ("Same. " * 9, "Same. " * 9, "Other", None)], 0
        for step in range(50):
            chat, action = pick.choice(chats), pick.choice(["send", "send", "cancel", "retry", "undo", "evict"])
            options = {"temperature": 1, "seed": step, "max_tokens": pick.randint(1, 25)}
            schedule = pick.choice(["auto", "fixed", "off"])
            if action == "cancel":
                with chat.stream("Stop", schedule=schedule, **options) as stream:
                    next(event for event in stream if isinstance(event, Text) or step % 2)
                assert cold.generate(chat.messages[:-1], **options).text.startswith(chat.messages[-1]["content"])
            elif action == "evict":
                engine.generate(pick.choices(LETTERS, k=400), max_tokens=1)
            elif action == "undo" and len(chat.messages) > 1:
                chat.undo()
            else:
                if action == "retry" and len(chat.messages) > 1:
                    reply = chat.retry(schedule=schedule, **options)
                else:
                    reply = chat.send(f"Step {step}", schedule=schedule, **options)
                assert reply.tokens == cold.generate(chat.messages[:-1], schedule="off", **options).tokens
                finished += 1
            assert inside(engine, lambda runtime: runtime.models.pool.nbytes) <= engine.info.cache_bytes
    assert finished > 15
