"""What someone who embeds the server needs to see: origins, the log, speeds, pieces as they come, and its state."""

import json
import subprocess
import sys

import httpx
import pytest

from minicpm_edge import Progress
from tests.server.serving import HELLO, serving
from tests.server.test_dialects import CHAT_TOOLS, FUNCTION, THEIR_TOOLS
from tests.service.test_sharing import until
from tests.terminal import COMMAND, run

CHAT = "/v1/chat/completions"
ROUTES = {CHAT: {"messages": HELLO}, "/v1/completions": {"prompt": "a"}, "/v1/responses": {"input": "a"}}
ROUTES |= {"/v1/messages": {"messages": HELLO}}


@pytest.fixture(scope="module")
def served(babbler):
    origins = ["vscode-webview://*", "http://localhost:*", "https://*.example.org/", "file://"]
    with serving(babbler.load(max_context=400), origins, defaults={"max_tokens": 9}) as served:
        yield served


def test_patterns_of_origins(served):
    allowed = [
        "vscode-webview://1a2b",
        "http://localhost:5173",
        "http://localhost",
        "https://a.b.example.org",
        "file://",
    ]
    for origin in (*allowed, "http://localhost.evil.io", "https://localhost:1", "https://evilexample.org", "null"):
        answer = served.http.get("/v1/models", headers={"origin": origin})
        assert answer.headers.get("access-control-allow-origin") == (origin if origin in allowed else None)
        assert (answer.status_code, f"--allow-origin {origin}" in answer.text) == (
            (200, False) if origin in allowed else (403, True)
        )
    assert "such as" in run("serve", "--allow-origin", "http://localhost*", code=2).stderr


def test_one_line_for_each_request_and_none_of_its_text(babbler):
    secret = {"messages": [{"role": "user", "content": "Hush"}], "max_tokens": 2, "odd": 1}
    with serving(babbler.load()) as served:
        served.http.post(CHAT, json=secret)
        served.http.post(CHAT, json={"messages": [{"role": "user", "content": {"Hush": 1}}]})
        served.http.post(CHAT, json=secret, headers={"origin": "https://evil.example"})
        served.http.get("/a%0Ab?key=Hush")
    wanted = [("200", "length", "tok/s", "odd"), ("400", "Message 1"), ("403", "evil.example"), (r"/a\nb 404",)]
    for line, parts in zip(served.log, wanted, strict=True):
        assert [part for part in parts if part not in line] == []
    assert "Hush" not in "".join(served.log)
    with serving(babbler.load(), logs_prompts=True) as served:
        served.http.post(CHAT, json=secret)
    assert "Hush" in served.log[0]


@pytest.mark.parametrize("path", ROUTES)
def test_replies_carry_their_speed_and_never_another_models_name(served, path):
    body = ROUTES[path] | {"schedule": "fixed"}
    timings = served.http.post(path, json=body).json()["timings"]
    assert timings["predicted_n"] == 9
    assert timings["predicted_per_second"] > 0
    assert timings["draft_n"] > timings["draft_n_accepted"]
    assert '"draft_n_accepted"' in served.http.post(path, json=body | {"stream": True}).text
    names = ("4bit", "openbmb/minicpm5-2b", "demo:latest", "gpt-5", served.engine.info.model)
    assert [served.http.post(path, json=body | {"model": name}).status_code for name in names] == [
        404,
        404,
        404,
        200,
        200,
    ]


def test_reasoning_tokens_and_logprobs_as_they_are_written(served):
    asking = {
        "model": "m",
        "messages": HELLO,
        "logprobs": True,
        "max_tokens": 20,
        "extra_body": {"think": True, "think_budget": 3},
    }
    whole = served.openai.chat.completions.create(**asking)
    chunks = [chunk.choices[0] for chunk in served.openai.chat.completions.create(**asking, stream=True)]
    pieces = [[entry.token for entry in choice.logprobs.content] for choice in chunks if choice.logprobs]
    assert pieces == [[entry.token] for entry in whole.choices[0].logprobs.content]
    assert len(pieces) == 20 - whole.usage.completion_tokens_details.reasoning_tokens < 20


def test_a_calls_arguments_come_as_they_are_written(scripted):
    script = ["<function", ' name="look">', '<param name="zip">', "one ", '"two" ', "&lt;3", "</param>", "</function>"]
    with serving(scripted(script).load()) as served:
        chat = served.openai.chat.completions.create(model="m", messages=HELLO, tools=CHAT_TOOLS, stream=True)
        responses = served.openai.responses.create(
            model="m", input="a", tools=[{"type": "function", **FUNCTION}], stream=True
        )
        messages = served.anthropic.messages.create(
            model="m", messages=HELLO, tools=THEIR_TOOLS, max_tokens=99, stream=True
        )
        for pieces in (
            [call.function.arguments for chunk in chat for call in chunk.choices[0].delta.tool_calls or ()],
            [event.delta for event in responses if event.type.endswith("arguments.delta")],
            [event.delta.partial_json for event in messages if event.type == "content_block_delta"],
        ):
            assert json.loads("".join(pieces)) == {"zip": 'one "two" <3'}
            assert len(pieces) >= 4
        cut = served.openai.responses.create(
            model="m", input="a", tools=[{"type": "function", **FUNCTION}], stream=True, max_output_tokens=4
        )
        assert [item.status for item in list(cut)[-1].response.output] == ["incomplete"] * 2


def test_tokenize_and_detokenize(served):
    text = "好 <|im_end|>"
    tokens = served.http.post("/tokenize", json={"content": text}).json()["tokens"]
    assert (
        tokens == served.http.post("/tokenize", json={"prompt": text}).json()["tokens"] == served.engine.tokenize(text)
    )
    assert served.http.post("/detokenize", json={"tokens": tokens}).json()["content"] == text
    for path, body in (("/tokenize", {}), ("/tokenize", {"content": 1}), ("/detokenize", {"tokens": [999]})):
        assert served.http.post(path, json=body).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_truncation_trims_as_a_chat_does(served, stream):
    turns = [{"role": role, "content": f"{n} " * 20} for n in range(9) for role in ("user", "assistant")] + HELLO
    body = {"input": turns, "instructions": "Brief.", "stream": stream}
    assert served.http.post("/v1/responses", json=body).status_code == 400
    answer = served.http.post("/v1/responses", json=body | {"truncation": "auto"})
    in_a_chat = served.engine.chat(system="Brief.", messages=turns[:-1]).send("Hello", max_tokens=9)
    assert f'"input_tokens": {in_a_chat.stats.prompt_tokens},' in answer.text


def test_health_tells_the_state(babbler):
    with serving(babbler.load(), ready=False) as served:
        served.service.progress = Progress("download", "a/b", 3, 10)
        answer = served.http.get("/health")
        assert (answer.status_code, answer.json()["state"], answer.json()["progress"]) == (
            503,
            "downloading",
            {"done": 3, "total": 10},
        )
        served.server.ready(served.engine)
        assert served.http.get("/health").json() == {"status": "ok", "state": "ready", "progress": None}


def test_a_child_tells_its_address_before_it_loads_and_ends_with_its_parent(babbler):
    parent = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL); input()"
    command = [sys.executable, "-c", parent, *COMMAND, "serve", *babbler.flags, "--port", "0", "--exit-with-parent"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as app:
        words = app.stdout.readline().split()
        assert words[:2] == ["Listening", "on"]
        until(lambda: httpx.get(f"{words[2]}/health", trust_env=False, timeout=60).status_code == 200)
        app.kill()
        assert app.stdout.read().startswith("Serving on")  # It returns once the server has ended too.
