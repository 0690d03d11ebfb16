"""Each dialect through its own client package, on a pair that thinks, calls two tools and then answers."""

import json
import os
import shutil
import subprocess

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.pairs import marked, scripted_pair
from tests.server.serving import HELLO, serving
from tests.terminal import until

CALLS = [f'<function name="look"><param name="zip">{code}</param></function>' for code in (10115, 20095)]
PARAMETERS = {"type": "object", "properties": {"zip": {"type": "string"}}}
FUNCTION = {"name": "look", "parameters": PARAMETERS}
CHAT_TOOLS, THEIR_TOOLS = [{"type": "function", "function": FUNCTION}], [{"name": "look", "input_schema": PARAMETERS}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


class Verdict(pydantic.BaseModel):
    sunny: bool


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    script, after = (
        ["Hm.", "</think>", "\n\n", "Looking.", *CALLS],
        ("<tool_response>", ["So.", "</think>", "It is ", "sunny."]),
    )
    with serving(
        scripted_pair(tmp_path_factory.mktemp("agent"), script, after=after, has_marker=False).load(),
        defaults={"think": True},
    ) as served:
        yield served


@pytest.fixture(scope="module")
def wild(babbler):
    with serving(babbler.load(), served_name="mine") as served:
        yield served


def test_chat_streams_a_tool_loop_that_stays_warm(agent):
    asking = {"model": "any", "stream_options": {"include_usage": True}, "tools": CHAT_TOOLS}
    chunks = list(agent.openai.chat.completions.create(messages=HELLO, stream=True, **asking))
    assert (chunks[0].choices[0].delta.role, len({chunk.id for chunk in chunks}), chunks[-1].choices) == (
        "assistant",
        1,
        [],
    )
    assert [call.index for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or ()] == [0, 1]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    first = state.get_final_completion()
    message = first.choices[0].message
    assert (message.reasoning_content, message.content, first.choices[0].finish_reason) == (
        "Hm.",
        "Looking.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"zip": "10115"}, {"zip": "20095"}]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
    agent.openai.chat.completions.create(model="any", messages=[{"role": "user", "content": "A title?"}])
    second = agent.openai.chat.completions.create(model="any", messages=[*HELLO, message, *results], tools=CHAT_TOOLS)
    ChatCompletion.model_validate(second.model_dump())
    assert (second.choices[0].message.content, second.usage.prompt_tokens_details.cached_tokens) == (
        "It is sunny.",
        first.usage.total_tokens - 1,
    )
    assert not any(word in "".join(agent.log) for word in ("Hello", "sunny"))
    until(lambda: agent.log and "tok/s" in agent.log[-1])


def test_responses_flatten_groups_and_stay_warm(agent):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "maps", "tools": [{"type": "function", **FUNCTION}]}]
    asking = {"model": "any", "extra_body": {"tools": tools}, "instructions": "Brief.", "store": False}
    with agent.openai.responses.stream(input="Hello", **asking) as stream:
        numbers, first = [event.sequence_number for event in stream], stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[2].namespace, first.output[2].arguments, first.output_text) == (
        "maps",
        '{"zip": "10115"}',
        "Looking.",
    )
    picture = [{"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": picture} for item in first.output[2:]
    ]
    second = agent.openai.responses.create(input=[*HELLO, *first.output, *results], **asking)
    Response.model_validate(second.model_dump() | {"tools": []})
    assert (second.output_text, second.usage.input_tokens_details.cached_tokens) == (
        "It is sunny.",
        first.usage.total_tokens - 1,
    )


def test_messages_stream_and_their_counts_add_up(agent):
    def system(conversation):
        return [
            {"type": "text", "text": f"x-anthropic-billing-header: {conversation}"},
            {"type": "text", "text": "Terse."},
        ]

    asking = {"model": "any", "tools": THEIR_TOOLS}
    with agent.anthropic.messages.stream(messages=HELLO, system=system(1), max_tokens=10**6, **asking) as stream:
        first = stream.get_final_message()
    assert ([block.type for block in first.content], first.stop_reason) == (
        ["thinking", "text", "tool_use", "tool_use"],
        "tool_use",
    )
    assert (first.content[0].thinking, first.content[3].input) == ("Hm.", {"zip": "20095"})
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": [IMAGE]} for block in first.content[2:]]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    history.append({"role": "system", "content": "Go on."})
    second = agent.anthropic.messages.create(
        messages=history, system=system(22), max_tokens=99, stop_sequences=["sun"], **asking
    )
    assert (second.content[1].text, second.stop_reason, second.stop_sequence) == ("It is ", "stop_sequence", "sun")
    usage, whole = second.usage, agent.anthropic.messages.count_tokens(messages=history, system=system(333), **asking)
    assert usage.input_tokens + usage.cache_read_input_tokens == whole.input_tokens
    assert usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.output_tokens - 1


def test_a_budget_that_ends_inside_a_call_says_length(scripted):
    with serving(scripted([*marked('<function name="look">'), "<param", "</function>"]).load()) as served:
        asking = {"model": "any", "messages": HELLO, "max_tokens": 2}
        assert served.openai.chat.completions.create(tools=CHAT_TOOLS, **asking).choices[0].finish_reason == "length"
        *_, last = served.openai.chat.completions.create(tools=CHAT_TOOLS, stream=True, **asking)
        assert last.choices[0].finish_reason == "length"
        assert served.anthropic.messages.create(tools=THEIR_TOOLS, **asking).stop_reason == "max_tokens"
        *_, last = served.openai.responses.create(model="any", input="Hello", max_output_tokens=2, stream=True)
        assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")


def test_a_schema_binds_the_answer_and_not_the_reasoning(agent):
    message = (
        agent.openai.chat.completions.parse(model="any", messages=HELLO, response_format=Verdict).choices[0].message
    )
    assert (type(message.parsed), message.reasoning_content) == (Verdict, "Hm.")
    assert type(agent.openai.responses.parse(model="any", input="Hello", text_format=Verdict).output_parsed) is Verdict
    assert (
        type(
            agent.anthropic.messages.parse(
                model="any", messages=HELLO, max_tokens=200, output_format=Verdict
            ).parsed_output
        )
        is Verdict
    )


def test_choices_seeds_logprobs_and_sglangs_extras(wild):
    asking = {"model": "any", "messages": HELLO, "max_tokens": 6, "temperature": 1, "seed": 5}
    both = wild.openai.chat.completions.create(n=2, logprobs=True, top_logprobs=3, extra_body={"top_k": -1}, **asking)
    own = [wild.engine.generate("Hello", max_tokens=6, temperature=1, seed=seed).text for seed in (5, 6)]
    assert [choice.message.content for choice in both.choices] == own
    assert ["".join(entry.token for entry in choice.logprobs.content) for choice in both.choices] == own
    assert (both.usage.completion_tokens, len(both.choices[0].logprobs.content[0].top_logprobs)) == (12, 3)
    begun = [*HELLO, {"role": "assistant", "content": "x"}]
    extras = {"ebnf": 'root ::= "xy"', "continue_final_message": True}
    assert (
        wild.openai.chat.completions.create(**asking | {"messages": begun}, extra_body=extras)
        .choices[0]
        .message.content
        == "y"
    )
    assert (
        [model.id for model in wild.openai.models.list()]
        == [model.id for model in wild.anthropic.models.list()]
        == ["mine"]
    )


def test_plain_completions_take_text_and_ids(wild):
    expected = wild.engine.generate("abc", raw=True, max_tokens=16).text
    whole = wild.openai.completions.create(model="any", prompt=["abc", "abc"], logprobs=1)
    assert [(choice.text, "".join(choice.logprobs.tokens)) for choice in whole.choices] == [(expected, expected)] * 2
    chunks = wild.openai.completions.create(model="any", prompt=wild.engine.tokenize("abc"), stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abc" + expected


@pytest.mark.slow
def test_an_agent_framework_runs_its_tool_loop(agent):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.tools import Tool

    for kind in (OpenAIChatModel, OpenAIResponsesModel):
        asked = []

        def look(zip: str, asked=asked) -> str:
            asked.append(zip)
            return "ok"

        model = kind("any", provider=OpenAIProvider(base_url=f"{agent.url}/v1", api_key="none"))
        tool = Tool.from_schema(look, "look", "Look.", PARAMETERS)
        tool.strict = False
        assert (Agent(model, tools=[tool]).run_sync("Hello").output, sorted(asked)) == (
            "It is sunny.",
            ["10115", "20095"],
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["codex", "claude"])
def test_a_coding_agent_gets_through_a_call_and_its_result(scripted, tmp_path, name):
    if not (program := shutil.which(name)):
        pytest.skip(f"{name} is not installed; see docs/development.md")
    (tmp_path / "note.txt").write_text("a-secret-word")
    tool, key, value = (
        ("exec_command", "cmd", "cat note.txt") if name == "codex" else ("Read", "file_path", tmp_path / "note.txt")
    )
    call = f'<function name="{tool}"><param name="{key}">{value}</param></function>'
    with serving(
        scripted(marked(call), after=("<tool_response>", ["All done."])).load(max_context=131072, draft="none")
    ) as served:
        home = tmp_path / "home"
        home.mkdir()
        (home / "config.toml").write_text(
            'model = "minicpm"\nmodel_provider = "edge"\nmodel_context_window = 131072\n'
            "check_for_update_on_startup = false\n"
            "[analytics]\nenabled = false\n[feedback]\nenabled = false\n[features]\nplugins = false\napps = false\n"
            f'[model_providers.edge]\nname = "minicpm-edge"\nbase_url = "{served.url}/v1"\n'
        )
        quiet = (
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            "DISABLE_TELEMETRY",
            "DISABLE_AUTOUPDATER",
            "DISABLE_ERROR_REPORTING",
        )
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)} | dict.fromkeys(
            quiet, "1"
        )
        environment |= {"ANTHROPIC_BASE_URL": served.url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "minicpm"}
        # Whatever a client still tries to reach ends at this server, which is no proxy.
        environment |= {"HTTPS_PROXY": served.url, "NO_PROXY": "127.0.0.1", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072"}
        flags = ["exec", "--skip-git-repo-check"] if name == "codex" else ["--tools", "Read", "-p"]
        done = subprocess.run(
            [program, *flags, "Read the note"], cwd=tmp_path, env=environment, input="", capture_output=True, text=True
        )
        prompts = served.engine._session.inside(
            lambda scheduler: [context.tokens for context in scheduler.models.pool.idle]
        )
        assert "All done." in done.stdout, done.stderr
        assert any("a-secret-word" in served.engine.detokenize(prompt) for prompt in prompts)


def test_a_grammar_past_the_limit_is_refused_and_not_cut(wild):
    ebnf = 'root ::= "a"' + " " * 200_000 + '"b"'
    with pytest.raises(openai.BadRequestError, match="ebnf has 200,015 characters"):
        wild.openai.completions.create(model="any", prompt="abc", extra_body={"ebnf": ebnf})
