"""Ollama's API, through its own clients and LangChain's."""

import json
import os
import subprocess
from pathlib import Path

import ollama
import pytest

from minicpm_edge.server.dialects.ollama_fields import keep_alive
from tests.pairs import scripted_pair
from tests.server.serving import HELLO, serving
from tests.server.test_dialects import CALLS, Verdict
from tests.service.test_sharing import until


def look(zip: str) -> str:
    """Look up the weather."""
    return "ok"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    script, after = (
        ["Hm.", "</think>", "Looking.", *CALLS],
        ("<tool_response>", ["So.", "</think>", "It is ", "sunny."]),
    )
    with serving(
        scripted_pair(tmp_path_factory.mktemp("agent"), script, after=after, has_marker=False).load(),
        served_name="mine",
    ) as served:
        yield served


@pytest.fixture
def wild(babbler):
    with serving(babbler.load(), served_name="mine", idle_seconds=600) as served:
        yield served


def test_a_streamed_tool_loop_with_thinking(agent):
    client = ollama.Client(agent.url)
    *parts, last = client.chat("mine:latest", HELLO, tools=[look], stream=True)
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    assert ["".join(part.message.get(key) or "" for part in parts) for key in ("thinking", "content")] == [
        "Hm.",
        "Looking.",
    ]
    assert [call.function.arguments for call in calls] == [{"zip": "10115"}, {"zip": "20095"}]
    assert last.done
    assert last.done_reason == "stop"
    assert last.eval_count == 6
    assert last.total_duration > last.prompt_eval_duration > 0
    results = [{"role": "Tool", "tool_name": "look", "content": "ok"}] * 2
    second = client.chat(
        "mine", [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=[look], think="low"
    )
    assert (second.message.thinking, second.message.content) == ("So.", "It is sunny.")


def test_generate_its_options_and_its_formats(wild):
    client, options = ollama.Client(wild.url), {"num_predict": 9, "seed": 1, "temperature": 1, "num_ctx": 5, "top_k": 5}
    same = {"max_tokens": 9, "seed": 1, "temperature": 1, "top_k": 5}
    reply = client.generate("mine", "Go", system="Brief.", think=False, options=options)
    messages = [{"role": "system", "content": "Brief."}, {"role": "user", "content": "Go"}]
    assert (reply.response, reply.done_reason) == (wild.engine.generate(messages, **same).text, "length")
    assert (
        client.generate("mine", "Go", raw=True, options=options).response
        == wild.engine.generate("Go", raw=True, **same).text
    )
    Verdict.model_validate_json(
        client.chat("mine", HELLO, think=False, format=Verdict.model_json_schema()).message.content
    )
    assert "unknown" not in "".join(wild.log)


def test_listing_loading_and_unloading(wild):
    client = ollama.Client(wild.url)
    assert client.generate("mine", keep_alive=0).done_reason == "unload"
    (listed,), shown = client.list().models, client.show("mine")
    assert (listed.model, listed.size, len(listed.digest)) == ("mine:latest", wild.engine.info.file_bytes, 64)
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools", "thinking"], 32768)
    assert (client.ps().models, wild.engine.memory().weights, client.pull("mine").status) == ([], 0, "success")
    assert wild.http.get("/health").json()["state"] == "unloaded"
    assert client.chat("mine", keep_alive="-1s").done_reason == "load"
    assert client.ps().models[0].expires_at.year > 2050
    client.chat("mine", HELLO, options={"num_predict": 1})
    assert client.ps().models[0].expires_at.year < 2050
    client.chat("mine", HELLO, options={"num_predict": 1}, keep_alive="10ms")
    until(lambda: not wild.engine.memory().weights)
    assert (wild.http.head("/").status_code, wild.http.get("/api/version").json()) == (200, {"version": "0.33.0"})
    assert list(map(keep_alive, ("1h30m", "-1", 2.5, "0", "1.5s", None, 1e30))) == [5400, -1, 2.5, 0, 1.5, None, -1]


def test_refusals_and_guards(wild):
    client = ollama.Client(wild.url)
    for ask, status, named in (
        (lambda: client.chat("llama3", HELLO), 404, "Ask for mine"),
        (lambda: client.show("4bit"), 404, "not loaded"),
        (lambda: client.embed("mine", "a"), 501, "embeddings"),
        (lambda: client.generate("mine", "a", images=[b"a"]), 400, "images"),
        (lambda: client.generate("mine", "a", suffix="b"), 400, "suffix"),
        (lambda: client.chat("mine", HELLO, keep_alive="soon"), 400, "keep_alive"),
        (lambda: list(client.generate("mine", "x" * 40_000, stream=True)), 400, "too long"),
    ):
        with pytest.raises(ollama.ResponseError, match=named) as refused:
            ask()
        assert refused.value.status_code == status
    body, form = (
        json.dumps({"prompt": "a", "options": {"num_predict": 2}}),
        {"content-type": "application/x-www-form-urlencoded"},
    )
    answer = wild.http.post("/api/generate", content=body, headers=form)
    assert answer.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in answer.text.splitlines()][-2:] == [False, True]
    assert (
        wild.http.post("/api/generate", content=body, headers=form | {"origin": "http://localhost"}).status_code == 403
    )


def test_langchain(agent):
    from langchain_core.messages import ToolMessage
    from langchain_ollama import ChatOllama

    model = ChatOllama(model="mine", base_url=agent.url, reasoning=True, validate_model_on_init=True).bind_tools([look])
    first = model.invoke("Hello")
    assert [call["args"]["zip"] for call in first.tool_calls] in (["10115", "20095"], [10115, 20095])
    second = model.invoke(["Hello", first, *(ToolMessage("ok", tool_call_id=call["id"]) for call in first.tool_calls)])
    assert (second.content, second.additional_kwargs["reasoning_content"]) == ("It is sunny.", "So.")
    assert second.usage_metadata["output_tokens"] == 5


JS = """
const { Ollama } = require("ollama");
(async () => {
  const client = new Ollama({ host: process.argv[1] }), model = (await client.list()).models[0].name, said = [];
  const parameters = { properties: { zip: { type: "string" } } }, messages = [{ role: "user", content: "Hi" }];
  const tools = [{ type: "function", function: { name: "look", parameters } }];
  for await (const part of await client.chat({ model, tools, messages, stream: true }))
    said.push(part.message.content, ...(part.message.tool_calls ?? []).map((call) => call.function.arguments.zip));
  const { thinking } = await client.generate({ model, prompt: "Hi" });
  console.log(said.join(""), thinking, (await client.ps()).models.length);
})();
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path(os.environ.get("NODE_PATH", ""), "ollama").is_dir(), reason="NODE_PATH has no ollama")
def test_the_js_client(agent):
    assert subprocess.check_output(["node", "-e", JS, agent.url], text=True) == "Looking.1011520095 Hm. 1\n"


def test_what_its_clients_really_send_is_taken(wild):
    def said(messages=HELLO, **options):
        body = {"messages": messages, "stream": False, "think": False, "options": {"num_predict": 20.0} | options}
        return wild.http.post("/api/chat", json=body).json()["message"]["content"]

    plain = said()
    assert said([{"role": "system"}, *HELLO]) == plain
    assert said(repeat_penalty=0, top_k=40.0, seed=1.0, top_p=1.5, temperature=-1, mirostat=1, typical_p=0.7) == plain
    assert said(repeat_penalty=5, repeat_last_n=0) == plain
    assert plain != said(repeat_penalty=5, repeat_last_n=2) != said(repeat_penalty=5, repeat_last_n=64)
    assert said(repeat_penalty=5, repeat_last_n=64) == said(repeat_penalty=5)


def test_what_its_clients_read_is_sent(wild):
    client, asking = ollama.Client(wild.url), {"think": False, "options": {"num_predict": 5}}
    first = client.generate("mine", "Go", system="Brief.", logprobs=True, top_logprobs=2, **asking)
    *_, second = client.generate("mine", "On", context=first.context, stream=True, **asking)
    chat = wild.engine.chat(system="Brief.")
    expected = [chat.send(text, max_tokens=5).stats.prompt_tokens for text in ("Go", "On")]
    assert [first.prompt_eval_count, second.prompt_eval_count] == expected
    assert len(second.context) > len(first.context)
    assert ("".join(entry.token for entry in first.logprobs), len(first.logprobs[0].top_logprobs)) == (
        first.response,
        2,
    )
    assert client.generate("mine", "Go", context=[20, 21], **asking).done
    assert ".Tools" in client.show("mine").template
    assert "another server" in wild.http.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]


def test_a_chat_past_the_context_leaves_old_turns_out_unless_told_not_to(yes):
    turns = [{"role": role, "content": "word " * 9} for _ in range(200) for role in ("user", "assistant")] + HELLO
    with serving(yes.load(max_context=400)) as served:
        body = {"messages": turns, "stream": False, "think": False}
        answers = [served.http.post("/api/chat", json=body | {"truncate": asked}) for asked in (None, True, False)]
    assert [answer.status_code for answer in answers] == [200, 200, 400]
    assert 250 < answers[0].json()["prompt_eval_count"] < 400


@pytest.mark.slow
def test_litellm(agent, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Or else it fetches a price list.
    monkeypatch.setenv("OLLAMA_API_BASE", agent.url)
    import litellm

    parameters = {"type": "object", "properties": {"zip": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
    asking = {"model": "ollama_chat/mine", "api_base": agent.url, "tools": tools, "frequency_penalty": 0}
    assert litellm.get_model_info("ollama_chat/mine")["supports_function_calling"]
    first = litellm.completion(messages=HELLO, **asking).choices[0].message
    assert [json.loads(call.function.arguments)["zip"] for call in first.tool_calls] == ["10115", "20095"]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in first.tool_calls]
    chunks = litellm.completion(messages=[*HELLO, first, *results], stream=True, **asking)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is sunny."
    plain = litellm.completion(model="ollama/mine", api_base=agent.url, messages=HELLO, frequency_penalty=0)
    assert plain.choices[0].message.content.startswith("Looking.")
