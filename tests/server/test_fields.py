"""A field that would change the reply is honoured or refused by name, on every route."""

import json
import random
import socket

import anthropic
import httpx
import pytest

from minicpm_edge.server import listening
from minicpm_edge.server.fields import FIELDS
from tests.server.serving import HELLO, serving
from tests.terminal import until

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HELLO},
}
SEVEN = {"const": 7}


@pytest.fixture(scope="module")
def served(babbler):
    with serving(babbler.load(max_context=300), defaults={"max_tokens": 12}) as served:
        yield served


def post(served, path=CHAT, **fields):
    return served.http.post(path, json=BODIES[path] | fields)


def text(served, path=CHAT, **fields):
    answer = post(served, path, **fields).json()
    if path in (CHAT, COMPLETIONS):
        return answer["choices"][0]["message"]["content"] if path == CHAT else answer["choices"][0]["text"]
    return (answer["output"][-1] if path == RESPONSES else answer)["content"][-1]["text"]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SEVEN},
        {"json_schema": json.dumps(SEVEN)},
        {"structured_outputs": {"regex": "7"}},
        {"guided_choice": ["7"]},
        {"response_format": {"type": "json_object", "schema": SEVEN}},
        {"grammar": 'root ::= "7"'},
        {"guided_grammar": 'start: "7"'},
        {"format": SEVEN},
        {"extra_body": {"guided_regex": "7"}},
    ],
    ids=str,
)
def test_each_servers_way_of_holding_the_answer(served, fields):
    assert [text(served, path, **fields) for path in BODIES] == ["7"] * 4


def test_other_names_and_special_values(served):
    best, penalized = text(served), text(served, repetition_penalty=5)
    assert best != penalized == text(served, repeat_penalty=5) == text(served, options={"repeat_penalty": 5})
    assert text(served, temperature=5, top_p=0) == best
    assert len({text(served, temperature=5, seed=-1) for _ in range(2)}) == 2
    assert len(text(served, n_predict=3)) == 3
    assert post(served, COMPLETIONS, max_tokens=-1).json()["usage"]["total_tokens"] == 300


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"enable_thinking": True}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"think": "high"}, True),
        ({"think": "false"}, False),
        ({"reasoning_effort": "Off"}, False),
        ({"reasoning": {"enabled": True}}, True),
        ({"reasoning": {"effort": "high", "exclude": True}}, False),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, False),
    ],
    ids=str,
)
def test_each_servers_way_of_thinking(served, fields, thinks):
    choice = post(served, logprobs=True, **fields).json()["choices"][0]
    assert ("reasoning_content" in choice["message"]) == thinks
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == choice["message"]["content"]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"typical_p": 0.5}, "typical_p"),
        (CHAT, {"think": "perhaps"}, "think"),
        (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        (CHAT, {"repeat_penalty": -1}, "repeat_penalty"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        (COMPLETIONS, {"tools": [{"name": "f"}]}, "tools"),
        (MESSAGES, {"n": 2}, "n "),
        (RESPONSES, {"input": [*HELLO, {"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function"}] * 2}]}, "name"),
    ],
)
def test_what_cannot_be_honoured_is_named(served, path, fields, name):
    answer = post(served, path, **fields)
    assert answer.status_code == 400
    assert name in answer.json()["error"]["message"]
    assert post(served, path, typical_p=1, mirostat=0, repeat_last_n=64, stop_token_ids=[]).status_code == 200


def test_no_value_of_any_field_gives_a_500(served):
    pick = random.Random(0)
    values = [True, False, 0, -1, 2, 10**30, 0.5, "", "a", "{", "\ud83d", [], [[]], [1], ["a"], [{}], {}, {"type": []}]
    for name in FIELDS:
        value, path = pick.choice(values), pick.choice(list(BODIES))
        group, _, key = name.partition(".")
        body = json.dumps(BODIES[path] | {"max_completion_tokens": 1, group: {key: value} if key else value})
        answer = served.http.post(path, content=body, headers={"content-type": "application/json"})
        assert answer.status_code in (200, 400), body


def test_notices_and_unknown_fields_reach_the_log_and_a_stream_still_starts_with_its_size(served):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    history = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "So."}, *HELLO]
    asking = {"model": "any", "messages": history, "max_tokens": 1, "extra_body": {"od\nd": 1}}
    first, *_ = served.anthropic.messages.create(stream=True, **asking)
    assert first.message.usage.input_tokens > 0
    # The line is written after the response has ended.
    until(lambda: all(part in "".join(served.log) for part in ("cannot read", r"od\nd")))
    (model,) = served.anthropic.models.list()
    assert anthropic.types.ModelInfo.model_validate(model.model_dump()).max_input_tokens == 300


def test_a_raw_prompts_markers_are_tokens_and_a_messages_are_text(served):
    marked = "<|im_start|>user\nHi<|im_end|>"
    usage = post(served, COMPLETIONS, prompt=marked).json()["usage"]
    assert usage["prompt_tokens"] == 2 + len("user\nHi")
    assert served.engine.count_tokens(marked) == served.engine.count_tokens("") + len(marked)


def test_the_bytes_of_a_split_character_spell_it(scripted):
    with serving(scripted(["🙂".encode()[:2], "🙂".encode()[2:]]).load()) as served:
        entries = post(served, logprobs=True).json()["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "🙂"


@pytest.mark.parametrize("sent", [b"", b"POST /v1/ch", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nG"])
def test_a_connection_that_sends_no_request_is_dropped(served, monkeypatch, sent):
    monkeypatch.setattr(listening, "SILENT_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port), timeout=4) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read().startswith(b"HTTP") == (b"health" in sent)
