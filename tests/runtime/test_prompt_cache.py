"""Warm contexts on disk and in memory. They save reading, and can never change a reply."""

import os
import random
import shutil
import signal
import subprocess
import sys
from collections import namedtuple

import pytest

from minicpm_edge import Prefill
from minicpm_edge.runtime.prompt_cache import blocks
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from tests.pairs import LETTERS, SHARED, needs_shared, random_pair

DOCUMENT = random.Random(0).choices(LETTERS, k=600)
OPTIONS = {"max_tokens": 12, "temperature": 1, "seed": 1, "schedule": "fixed"}
BLOCK_BYTES = 128 * 2048


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def ask(pair, folder, question, document=DOCUMENT, **loading):
    with pair.load(prompt_cache=folder, **loading) as engine:
        return engine.generate([*document, question], **OPTIONS)


def stored(folder):
    return sorted(folder.glob("*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def cold(babbler):
    return ask(babbler, False, 31)


def test_a_stored_prefix_is_reused_to_the_token_and_drafts_as_when_cold(babbler, folder, cold):
    ask(babbler, folder, 30)
    before = {path: path.stat().st_ino for path in stored(folder)}
    reply = ask(babbler, folder, 31)
    assert (reply.stats.cached_tokens, reply.tokens, reply.stats.accepted_tokens) == (
        600,
        cold.tokens,
        cold.stats.accepted_tokens,
    )
    assert (len(before), len(stored(folder))) == (5, 6)
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])
    assert ask(babbler, folder, 31, DOCUMENT[:77]).stats.cached_tokens == 77
    assert len(stored(folder)) == 6


def test_packed_16_bit_contexts_come_back_too(tmp_path, folder, either_kernels):
    pair = random_pair(tmp_path, quantization={"group_size": 64, "bits": 4})
    with pair.load(prompt_cache=folder, precision="native") as engine:
        engine.generate(DOCUMENT[:260], max_tokens=1)
        from_memory = engine.generate([*DOCUMENT[:260], 31], **OPTIONS)
    reply = ask(pair, folder, 31, DOCUMENT[:260], precision="native")
    assert (reply.stats.cached_tokens, reply.tokens) == (260, from_memory.tokens)


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "version", "weights"])
def test_an_entry_that_is_not_exactly_right_is_computed_again(babbler, folder, cold, tmp_path, monkeypatch, damage):
    pair = babbler.copy(tmp_path)
    ask(pair, folder, 30)
    second, third = stored(folder)[1:3]
    data = bytearray(third.read_bytes())
    if damage == "version":
        monkeypatch.setattr(blocks, "VERSION", blocks.VERSION + 1)
    elif damage == "weights":
        os.utime(pair.target / "model.safetensors")
    else:
        data[-5000] ^= 1
        third.write_bytes({"cut": data[:999], "flipped": data, "swapped": second.read_bytes()}[damage])
    reply = ask(pair, folder, 31)
    assert (reply.tokens, reply.stats.cached_tokens) == (cold.tokens, 0 if damage in ("version", "weights") else 256)
    assert ask(pair, folder, 32).stats.cached_tokens == 600


def test_it_keeps_to_its_budget_and_the_oldest_end_goes_first(babbler, folder):
    for document in (DOCUMENT[:380], DOCUMENT[::-1][:380]):
        ask(babbler, folder, 30, document, prompt_cache_bytes=int(5.3 * BLOCK_BYTES))
        assert CacheFolder(folder).size() <= 5.3 * BLOCK_BYTES
    assert [ask(babbler, folder, 31, d).stats.cached_tokens for d in (DOCUMENT[:380], DOCUMENT[::-1][:380])] == [
        256,
        380,
    ]


@pytest.mark.parametrize("trouble", ["nearly full", "full", "not a folder"])
def test_a_disk_in_trouble_costs_only_the_entry(babbler, folder, cold, monkeypatch, trouble):
    if trouble == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(10**9))
    elif trouble == "full":
        monkeypatch.setattr(type(folder), "replace", lambda *paths: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
    else:
        folder.touch()
    assert ask(babbler, folder, 31).tokens == cold.tokens
    assert CacheFolder(folder).size() == 0


def test_processes_that_share_the_folder_or_are_killed_in_mid_write_spoil_nothing(babbler, folder, cold):
    program = f"""
import os, pathlib, sys, minicpm_edge
rename = pathlib.Path.replace
if sys.argv[1] == "killed":
    pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), 9) if b.suffix == ".safetensors" else rename(a, b)
engine = minicpm_edge.Engine.load({str(babbler.target)!r}, draft={str(babbler.draft)!r},
    prompt_cache={str(folder)!r}, precision="float32")
engine.generate({[*DOCUMENT, 30]}, max_tokens=2)
"""
    assert subprocess.run([sys.executable, "-c", program, "killed"]).returncode == -signal.SIGKILL
    assert (len(list(folder.glob("*.partial"))), stored(folder)) == (1, [])
    assert [p.wait() for p in [subprocess.Popen([sys.executable, "-c", program, "whole"]) for _ in range(2)]] == [0, 0]
    reply = ask(babbler, folder, 31)
    assert (reply.tokens, reply.stats.cached_tokens, list(folder.glob("*.partial"))) == (cold.tokens, 600, [])


def test_a_saved_chat_resumes_warm_and_deleting_it_spares_what_others_use(scripted, folder, tmp_path):
    pair, first = scripted(["one ", "two"]), {}
    with pair.load(prompt_cache=folder) as engine:
        for name in "ab":
            chat = engine.chat(system="Shared. " * 40)
            first[name] = chat.send(name * 200).stats.prompt_tokens
            chat.save(tmp_path / name)
    with pair.load(prompt_cache=folder) as engine:
        engine.load_chat(tmp_path / "a").forget()
        a, b = (engine.load_chat(tmp_path / name).send("More").stats.cached_tokens for name in "ab")
    assert 320 < a < 350
    assert b == first["b"] + 2


def test_warming_reads_ahead_and_gives_way(engine):
    prompt = [20 + n % 50 for n in range(30_000)]
    warming = engine.warm(prompt)
    events = iter(warming)
    done = next(event.done for event in events if isinstance(event, Prefill) and event.done)
    assert engine.generate([*prompt[:done], 5], max_tokens=3).stats.cached_tokens == done
    assert warming.reply is None
    events.close()


def test_a_warmed_chat_reads_only_its_question(engine):
    chat = engine.chat(system="Long. " * 50)
    warmed = chat.warm("A file.").wait()
    assert (warmed.tokens, warmed.finish_reason, len(chat.messages)) == ([], "stop", 1)
    assert chat.send("A file. Why?", max_tokens=1).stats.cached_tokens > 315


def test_side_requests_do_not_push_out_a_long_chat(babbler):
    with babbler.load(cache_bytes=6 * 256 * 2048) as engine:
        chat = engine.chat(system="Long. " * 150)
        chat.send("Go", max_tokens=1)
        for n in range(20):
            engine.generate([30 + n, 40, 50], max_tokens=1)
        assert chat.send("More", max_tokens=1).stats.cached_tokens > 900


@needs_shared
def test_a_tool_loop_on_the_real_template_reads_nothing_twice(scripted):
    pair = scripted(
        [
            "\n",
            "Hm.",
            "</think>",
            "\n\n",
            "<function",
            " name='f'>",
            "<param",
            ' name="v">',
            '{"a":true}',
            "</param>",
            "</function>",
        ]
    )
    shutil.copyfile(SHARED / "minicpm5" / "bf16" / "chat_template.jinja", pair.target / "chat_template.jinja")
    with pair.load() as engine:
        chat, said, read = engine.chat(), "Go", 1
        for _ in range(4):
            reply = chat.send(said, tools=[{"name": "f"}], think=True)
            assert reply.stats.cached_tokens == read - 1
            read = reply.stats.prompt_tokens + len(reply.tokens)
            said = [{"role": "tool", "content": "ok"}]
        assert engine.generate(chat.messages + said, tools=[{"name": "f"}], think=True).stats.cached_tokens == read - 1
