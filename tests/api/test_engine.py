"""What a desktop app does to the API."""

import asyncio
import gc
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from minicpm_edge import ContextError, Done, Error, InputError, ModelError, Prefill, Text
from minicpm_edge.runtime.generation import Generation
from minicpm_edge.runtime.threads import MLX_THREAD
from tests.pairs import DATA, after_each_round

SAMPLED = {"temperature": 1, "max_tokens": 30}


def first_text(stream):
    for event in stream:
        if isinstance(event, Text):
            break


def test_threads_that_ask_at_once_each_get_their_solo_reply(babbler):
    with ThreadPoolExecutor(4) as threads, threads.submit(babbler.load).result() as engine:

        def ask(seed):
            return engine.generate(f"Prompt {seed}", seed=seed, **SAMPLED).tokens

        assert list(threads.map(ask, range(8))) == list(map(ask, range(8)))


@pytest.mark.local
def test_cancel_takes_effect_within_a_round_and_keeps_the_partial_reply(engine, monkeypatch):
    chat, ready, rounds = engine.chat(), threading.Event(), []

    def cancel_in_the_third_round():
        rounds.append(None)
        if len(rounds) == 3:
            ready.wait()
            stream.cancel()

    after_each_round(monkeypatch, cancel_in_the_third_round)
    stream = chat.stream("Go")
    assert stream.reply is None
    ready.set()
    *events, done = stream
    assert (done.reply, done.reply.finish_reason, done.reply.stats.rounds) == (stream.reply, "cancelled", 3)
    assert chat.messages[-1]["content"] == "".join(event.text for event in events if isinstance(event, Text)) != ""


def test_cancel_in_a_long_prefill_keeps_the_finished_prefix(engine):
    prompt = [20 + index % 50 for index in range(20_000)]
    with engine.stream(prompt) as stream:
        done = next(event.done for event in stream if isinstance(event, Prefill) and event.done)
    assert stream.reply.finish_reason == "cancelled"
    assert stream.reply.tokens == []
    assert 0 < done <= 512
    assert engine.generate([*prompt[:done], 5], max_tokens=1).stats.cached_tokens == done


def test_a_queued_request_is_cancelled_without_waiting_its_turn(babbler):
    with babbler.load(max_concurrent=1) as engine, engine.stream("Go") as running:
        waiting = engine.stream("Next")
        waiting.cancel()
        assert waiting.reply.finish_reason == "cancelled"
        assert running.reply is None


def test_breaking_out_or_dropping_a_stream_stops_the_work(engine):
    chat = engine.chat()
    first_text(stream := chat.stream("Go"))
    assert stream.reply.finish_reason == "cancelled"
    chat.stream("Dropped")
    assert chat.send("Next", max_tokens=3).finish_reason == "length"
    assert [message["content"] for message in chat.messages[::2]] == ["Go", "Dropped", "Next"]


def test_async_streams_tasks_and_their_cancelling(engine):
    async def main():
        replies = await asyncio.gather(*(engine.agenerate("Go", seed=seed, **SAMPLED) for seed in (1, 2)))
        assert [reply.text for reply in replies] == [engine.generate("Go", seed=s, **SAMPLED).text for s in (1, 2)]
        chat, writing = engine.chat(), asyncio.Event()
        async for event in chat.stream("Left by break"):
            if isinstance(event, Text):
                break

        async def read():
            async with chat.stream("Left by cancelling") as stream:
                async for event in stream:
                    if isinstance(event, Text):
                        writing.set()

        task = asyncio.create_task(read())
        await writing.wait()  # This returns only if the loop is free while the reply is written.
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await chat.asend("Last", max_tokens=2)).finish_reason == "length"
        assert all(message["content"] for message in chat.messages)
        assert len(chat.messages) == 6

    asyncio.run(main())


@pytest.mark.parametrize("failing", ["write", "record"])
def test_a_failure_leaves_the_engine_and_the_chat_usable(engine, monkeypatch, failing):
    chat = engine.chat()
    expected = engine.generate("Go", seed=1, **SAMPLED).tokens
    with monkeypatch.context() as patch:
        patch.setattr(Generation, failing, lambda *arguments: mx.ones(2) @ mx.ones(3))
        with pytest.raises(ModelError, match="still usable"):
            chat.send("Go")
    assert chat.messages == []
    assert chat.send("Go", seed=1, **SAMPLED).tokens == expected


@pytest.mark.local
@pytest.mark.parametrize("way", ["close", "drop"])
def test_the_memory_comes_back(babbler, way):
    def held():
        gc.collect()
        MLX_THREAD.call(lambda: None)
        return mx.get_active_memory()

    before, engine = held(), babbler.load()
    engine.generate("Go", **SAMPLED)
    assert held() > before + 1_000_000
    if way == "close":
        stream = engine.stream("Go")
        engine.close()
        assert list(stream)[-1] == Done(stream.reply)
        with pytest.raises(Error, match="closed"):
            engine.generate("Go")
        engine.close()
    else:
        del engine
    assert held() < before + 20_000


@pytest.mark.local
def test_progress_runs_on_the_callers_thread_and_can_abort(babbler):
    seen = []
    babbler.load(progress=lambda step: seen.append((threading.current_thread(), step))).close()
    assert {thread for thread, _ in seen} == {threading.current_thread()}
    assert seen[0][1].done < seen[-1][1].done == seen[-1][1].total
    with pytest.raises(ZeroDivisionError):
        babbler.load(progress=lambda step: 1 / 0)


@pytest.mark.local
@pytest.mark.parametrize(
    "ending",
    ["pass", "s = [e.stream('Go') for _ in range(3)]; i = iter(s[0]); [next(i) for _ in range(9)]", "e.close()"],
)
def test_a_process_exits_quietly_at_any_moment(babbler, ending):
    program = (
        "import signal, sys, minicpm_edge\n"
        "handlers = [signal.getsignal(s) for s in signal.Signals]\n"
        f"e = minicpm_edge.Engine.load({str(babbler.target)!r}, draft={str(babbler.draft)!r})\n"
        "e.generate('Go', max_tokens=20, temperature=1, top_p=0.9)\n"
        "assert handlers == [signal.getsignal(s) for s in signal.Signals]\n"
        "assert not {'mlx_lm', 'transformers', 'huggingface_hub', 'rich'} & set(sys.modules)\n" + ending
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ("Go", {"temprature": 1}, "Did you mean temperature"),
        ("Go", {"temperature": float("nan")}, "temperature must be"),
        ("Go", {"top_p": 0}, "top_p must be"),
        ("Go", {"max_tokens": 0}, "max_tokens must be"),
        ("Go", {"max_tokens": True}, "max_tokens must be"),
        ("Go", {"seed": -1}, "seed must be"),
        ("Go", {"stop": [""]}, "none of them empty"),
        ("Go", {"schedule": "fast"}, "auto, fixed, off"),
        ([], {}, "Give a string"),
        (None, {}, "Give a string"),
        ([1, 999], {}, "Token ids are 0 to 319"),
    ],
)
def test_bad_input_is_refused_before_any_work(engine, prompt, options, complaint):
    with pytest.raises(InputError, match=complaint):
        engine.stream(prompt, **options)


def test_text_that_is_not_unicode_is_refused(engine):
    with pytest.raises(InputError, match="UTF-8"):
        engine.generate("bad \udcff byte")


def test_a_chat_takes_one_turn_at_a_time(engine):
    chat = engine.chat()
    with pytest.raises(InputError, match="nothing to undo"):
        chat.undo()
    with chat.stream("Go"), pytest.raises(InputError, match="still writing"):
        chat.send("Again")
    assert [message["role"] for message in chat.undo()] == ["user", "assistant"]


def test_a_saved_chat_goes_on_as_it_would_have(engine, tmp_path):
    chat = engine.chat(system="简短")
    chat.send("Go", think=True, think_budget=4, **SAMPLED)
    chat.save(tmp_path / "chat.json")
    assert (tmp_path / "chat.json").stat().st_mode & 0o777 == 0o600
    loaded = engine.load_chat(tmp_path / "chat.json")
    assert loaded.messages == chat.messages
    assert loaded.send("More", seed=1, **SAMPLED).text == chat.send("More", seed=1, **SAMPLED).text
    before = (tmp_path / "chat.json").read_text()
    chat.messages[0]["extra"] = object()
    with pytest.raises(InputError, match="Cannot save"):
        chat.save(tmp_path / "chat.json")
    assert (tmp_path / "chat.json").read_text() == before


def test_a_long_chat_keeps_its_window_from_turn_to_turn_and_in_its_file(babbler, tmp_path):
    with babbler.load(max_context=400) as engine:
        chat = engine.chat()
        replies = [chat.send(f"Question {n}", max_tokens=20) for n in range(16)]
        chat.save(tmp_path / "chat.json")
    assert json.loads((tmp_path / "chat.json").read_text())["left_out"] > 5
    assert sum(reply.stats.cached_tokens < 50 for reply in replies[8:]) <= 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_chat_and_a_plain_list_open_whole(engine, tmp_path, encoding):
    saved = json.loads((DATA / "chat-v1.json").read_text(encoding="utf-8"))
    for content in (saved, saved["messages"]):
        text = json.dumps(content, ensure_ascii=False, indent=1)
        (tmp_path / "c.json").write_text(text, encoding=encoding, newline="\r\n")
        chat = engine.load_chat(tmp_path / "c.json")
        assert chat.messages == saved["messages"]
    assert chat.send("More", max_tokens=1).tokens


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "not valid JSON"),
        ("3", "no list"),
        ("[3]", "Message 1"),
        ('{"format": "minicpm-edge-chat", "version": 9}', "Upgrade"),
    ],
)
def test_a_bad_chat_file_is_named(engine, tmp_path, content, complaint):
    (tmp_path / "c.json").write_text(content)
    with pytest.raises(InputError, match=f"c.json.*{complaint}"):
        engine.load_chat(tmp_path / "c.json")


def test_a_context_error_carries_its_numbers(babbler):
    with babbler.load(max_context=100) as engine:
        expected = {"x" * 300: engine.count_tokens("x" * 300), (20,) * 150: 150, "x" * 10_000: None}
        for prompt, tokens in expected.items():
            with pytest.raises(ContextError) as raised:
                engine.generate(prompt)
            copy = pickle.loads(pickle.dumps(raised.value))
            assert (copy.prompt_tokens, copy.max_context, str(copy)) == (tokens, 100, str(raised.value))
