"""What one client can learn of another's text, or of the owner's."""

import subprocess

import httpx
import pytest

from minicpm_edge.runtime.threads import DISK_THREAD
from tests.pairs import SteadyCosts, use_costs, words
from tests.server.serving import serving
from tests.terminal import COMMAND

CHAT = "/v1/chat/completions"


@pytest.fixture
def served(babbler):
    with serving(babbler.load()) as served:
        yield served


def ask(served, messages, **fields):
    return served.http.post(CHAT, json={"messages": messages, "max_tokens": 1} | fields).json()


def cached(served, *texts, roles=("user",)):
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return ask(served, messages)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("before", "after", "reused"), [("", "", 0), ("a" * 100, " Hush.", 0), ("a" * 300, " Hush.", 256)]
)
def test_a_right_guess_reuses_no_more_than_a_wrong_one(served, before, after, reused):
    cached(served, f"{before}The code is 4821.{after}")
    assert [cached(served, f"{before}The code is {guess}.") for guess in (9999, 4899, 4821)] == [reused] * 3


def test_nor_in_a_raw_prompt_or_after_a_system_prompt_that_both_know(served):
    def raw(text):
        return served.http.post("/v1/completions", json={"prompt": text, "max_tokens": 1}).json()["timings"]["cache_n"]

    assert [raw(f"The code is {guess}") for guess in ("4821.", "4821.", "48", "9", "4")] == [0] * 5
    found = [cached(served, "s" * 240, f"{code} opens it", roles=("system", "user")) for code in (4821, 9999, 4829)]
    assert found[1] == found[2] == pytest.approx(250, abs=2)


def test_nor_from_the_disk_where_a_conversation_still_goes_on_warm(babbler, tmp_path):
    first = [{"role": "user", "content": "a" * 300 + "The code is 4821. Hush."}]
    with serving(babbler.load(prompt_cache=tmp_path / "cache", cache_bytes=0)) as served:
        answer = ask(served, first, max_tokens=40)
        served.until_running(0)
        DISK_THREAD.call(lambda: None)
        going_on = ask(served, [*first, answer["choices"][0]["message"], {"role": "user", "content": "And?"}])
        assert going_on["timings"]["cache_n"] == answer["usage"]["total_tokens"] - 1
        assert [cached(served, "a" * 300 + f"The code is {guess}.") for guess in (9999, 4821)] == [256, 256]


@pytest.mark.parametrize("sends_its_reasoning", [True, False])
def test_an_agents_next_turn_is_as_warm_as_in_the_library(scripted, sends_its_reasoning):
    pair, messages = scripted(["Hm.", "\n", "</think>", "\n\n", "Yes."]), [{"role": "user", "content": "Hi"}]
    with serving(pair.load()) as served, pair.load() as alone:
        for _ in range(3):
            answer = ask(served, messages, think=True, max_tokens=9)
            assert answer["timings"]["cache_n"] == alone.generate(messages, think=True).stats.cached_tokens
            said = answer["choices"][0]["message"] | ({} if sends_its_reasoning else {"reasoning_content": None})
            messages = [*messages, said, {"role": "user", "content": "More"}]
    assert answer["timings"]["cache_n"] > 50


def test_no_reply_is_a_source_of_draft_tokens_for_another_request(scripted):
    with serving(scripted(words(20)).load(draft="none")) as served:
        use_costs(served.engine, SteadyCosts())
        asked = [ask(served, [{"role": "user", "content": "Go"}], max_tokens=30) for _ in range(2)]
    assert [answer["timings"]["draft_n"] for answer in asked] == [0, 0]


def test_the_log_names_no_file_that_was_left_out(babbler):
    turns = [{"role": "user", "content": f"{name}:\n```\n{'x' * 200}\n```\n\nWell?"} for name in ("divorce.txt", "b")]
    with serving(babbler.load(max_context=300)) as served:
        ask(served, turns, truncation="auto")
    assert "files are left out" in served.log[0]
    assert "divorce" not in served.log[0]


def test_a_port_gets_none_of_the_owners_text_in_the_settings_file(yes, tmp_path):
    (tmp_path / "config.toml").write_text('system = "The code is 4821."\nchoices = ["4821"]\nmax_tokens = 1')
    command, hello = [*COMMAND, "serve", *yes.flags, "--port", "0"], [{"role": "user", "content": "Hi"}]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, yes.load() as engine:
        try:
            url = next(line for line in server.stdout if "Serving" in line).split()[2].rstrip(".")
            answer = httpx.post(url + CHAT, json={"messages": hello}, trust_env=False, timeout=60).json()
        finally:
            server.terminate()
        assert answer["usage"]["prompt_tokens"] == engine.count_tokens(hello)
    assert answer["choices"][0]["message"]["content"] == "Yes"
