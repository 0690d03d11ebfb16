"""Web pages, bad requests, clients that leave, and the command itself."""

import copy
import json
import signal
import socket
import subprocess
import time
from contextlib import ExitStack

import httpx
import pytest

from minicpm_edge.decoding import verifier
from minicpm_edge.server import exchange
from tests.server.serving import HELLO, serving
from tests.terminal import COMMAND, run

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BODIES = {
    CHAT: {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}], "n": 1}
    | {
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}},
        "tool_choice": "auto",
    },
    "/v1/completions": {"prompt": "a", "stop": ["x"], "logit_bias": {"1": 1}, "seed": 1},
    RESPONSES: {
        "input": [*HELLO, {"type": "function_call", "name": "f", "arguments": "{"}],
        "reasoning": {"effort": "low"},
    }
    | {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}]},
    MESSAGES: {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "system": [{"text": "a"}]}
    | {"thinking": {"type": "enabled"}, "tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "f"}},
}
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def served(babbler):
    with serving(babbler.load(max_context=2000), origins=["https://app.example"], defaults={"max_tokens": 1}) as served:
        yield served


def test_a_web_page_cannot_use_it_unless_it_is_let_in(served):
    def status(**headers):
        return served.http.post(CHAT, content=json.dumps({"messages": HELLO}), headers=JSON | headers).status_code

    assert [status(origin=origin) for origin in ("https://evil.example", "null", "https://app.example")] == [
        403,
        403,
        200,
    ]
    hosts = ("evil.example:80", "localhost.evil.example", "localhost:1", "[::1]:1", "host.docker.internal")
    assert [status(host=host) for host in hosts] == [403, 403, 200, 200, 200]
    assert status(**{"content-type": "text/plain"}) == 415


def test_a_key_guards_all_but_health_and_preflights_and_health_waits_for_the_model(babbler):
    with serving(babbler.load(), origins=["https://app.example"], api_key="secret", ready=False) as served:
        assert served.http.get("/health").status_code == 503
        served.server.ready(served.engine)
        assert [served.http.get(path).status_code for path in ("/health", "/v1/models", "/other")] == [200, 401, 401]
        keys = [{"authorization": "Bearer secret"}, {"x-api-key": "secret"}, {"x-api-key": "é".encode()}]
        assert [served.http.get("/v1/models", headers=key).status_code for key in keys] == [200, 200, 401]
        preflight = served.http.options(
            CHAT, headers={"origin": "https://app.example", "access-control-request-method": "POST"}
        )
        assert preflight.headers["access-control-allow-origin"] == "https://app.example"


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path] * bool(path) + [place for key, item in inner for place in places(item, (*path, key))]


@pytest.mark.parametrize("path", BODIES)
def test_no_wrong_value_anywhere_gives_a_500(served, path):
    assert served.http.post(path, json=BODIES[path]).status_code == 200
    for *outer, last in places(BODIES[path]):
        for wrong in (None, -(10**30), "\ud83d", [[]], {"a": []}):
            inner = body = copy.deepcopy(BODIES[path])
            for key in outer:
                inner = inner[key]
            inner[last] = wrong
            assert served.http.post(path, content=json.dumps(body), headers=JSON).status_code in (200, 400), body


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_refusals_come_in_the_dialects_shape_before_any_stream(served, path):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for body, status, named in (
        ("{", 400, "JSON"),
        ("[" * 100_000, 400, "JSON"),
        ('{"temperature": NaN}', 400, "NaN"),
        (" " * 32_000_001, 413, "limit"),
        ({"messages": image}, 400, "image_url"),
        ({"messages": HELLO, "min_tokens": 3}, 400, "min_tokens"),
        ({"messages": [{"role": "user", "content": "x" * 3000}], "stream": True}, 400, "context_length_exceeded"),
    ):
        answer = served.http.post(path, content=body if isinstance(body, str) else json.dumps(body), headers=JSON)
        assert answer.status_code == status
        assert named in json.dumps(answer.json()["error"])
        assert ("type" in answer.json()) == (path == MESSAGES)


def connect(served, **fields):
    body, connection = (
        json.dumps({"messages": HELLO} | fields),
        socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)),
    )
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_clients_that_leave_free_their_places_and_a_full_queue_refuses_at_once(babbler):
    with serving(babbler.load(max_concurrent=2), capacity=4) as served:
        connections = [connect(served, stream=n % 2 == 0) for n in range(4)]
        served.until_running(4)
        refused = served.http.post(CHAT, json={"messages": HELLO})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        for left in (3, 2, 1, 0):
            connections.pop().close()
            served.until_running(left)
        with connect(served, stream=True):  # It never reads.
            assert served.http.post(CHAT, json={"messages": HELLO, "max_tokens": 3}).status_code == 200


def test_a_waiting_stream_gets_keep_alives_that_its_client_counts(babbler, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "_PATIENCE_SECONDS", 0.01)
    with serving(babbler.load(max_concurrent=1)) as served, connect(served):
        served.until_running(1)
        for path, first, alive in (
            (CHAT, '"role"', '"delta": {}'),
            (RESPONSES, "created", "in_progress"),
            (MESSAGES, "message_start", "ping"),
        ):
            with served.http.stream("POST", path, json={"messages": HELLO, "input": "a", "stream": True}) as answer:
                lines = (line for line in answer.iter_lines() if line.startswith("data:"))
                for word in (first, alive, alive):
                    assert word in next(lines)
        assert (
            served.http.post(
                CHAT, json={"messages": [{"role": "user", "content": "x" * 40_000}], "stream": True}
            ).status_code
            == 400
        )


def test_a_failing_model_fails_requests_and_health_until_it_works_again(served, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(verifier, "run_target", None)
        assert served.http.post(CHAT, json={"messages": HELLO}).status_code == 500
        assert served.http.get("/health").status_code == 503
    assert served.http.get("/health").status_code == 200


def test_an_idle_server_unloads_and_loads_again(babbler):
    with serving(babbler.load(), idle_seconds=0.05) as served:
        for _ in range(2):
            assert served.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 200
            while served.engine.memory().weights:
                time.sleep(0.01)


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_the_model_cards_command_serves_and_a_signal_ends_its_streams_properly(babbler, ending, code):
    card = ["--model-path", babbler.target, "--trust-remote-code", "--speculative-algorithm", "DSPARK", "--port", 0]
    card += ["--speculative-draft-model-path", babbler.draft, "--speculative-dspark-block-size", 7]
    with (
        subprocess.Popen(
            [*COMMAND, "serve", *map(str, card)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process,
        ExitStack() as cleanup,
    ):
        cleanup.callback(process.kill)  # or a failure would wait for it for ever
        url = next(line for line in process.stdout if line.startswith("Serving on")).split()[2].rstrip(".")
        if not code:
            assert "is in use" in run("serve", "--model", "./absent", "--port", httpx.URL(url).port, code=1).stderr
        with httpx.stream(
            "POST", url + CHAT, json={"messages": HELLO, "stream": True}, trust_env=False, timeout=60
        ) as answer:
            lines = filter(None, answer.iter_lines())
            # MLX's CPU back end first looks for a compiler through system(), which ignores SIGINT meanwhile.
            next(line for line in lines if '"delta": {"content"' in line)
            process.send_signal(ending)
            *_, error, last = lines
        assert "shutting down" in error
        assert last == "data: [DONE]"
        assert process.wait(20) == code
        assert "Traceback" not in process.stderr.read()
