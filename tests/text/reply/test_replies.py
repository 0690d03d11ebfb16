"""Text, thinking and tools, through models that speak a script."""

import asyncio
from typing import Annotated, Literal

import pytest

from minicpm_edge import Done, InputError, Notice, Prefill, Reasoning, Text, ToolCall
from minicpm_edge.api.request_options import RequestOptions
from minicpm_edge.api.tools import FunctionTool
from minicpm_edge.text.prompt.declarations import tool_schemas
from tests.pairs import edit_json, inside, words

SCHEDULES = ("auto", "fixed", "off")
CALL = [
    "<function",
    ' name="add">',
    "<param",
    ' name="a">',
    "2",
    "</param>",
    "<param",
    ' name="b">3',
    "</param>",
    "</function>",
]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_emoji_across_rounds_and_an_opening_indent(scripted, schedule):
    script = ["    ", *words(7), b"\xf0\x9f", b"\x99", b"\x82", "!"]
    with scripted(script).load() as engine:
        *events, done = engine.stream("Go", schedule=schedule)
    assert "".join(e.text for e in events if isinstance(e, Text)) == done.reply.text == f"    {''.join(words(7))}🙂!"


def test_a_stop_string_that_starts_inside_one_token_and_ends_in_another(scripted):
    with scripted(["Keep E", "N", "D gone", " EN"]).load() as engine:
        assert [event.text for event in engine.stream("Go", stop=["END"]) if isinstance(event, Text)] == ["Keep "]
        assert engine.generate("Go", stop="ENOUGH").text == "Keep END gone EN"


def test_reasoning_streams_apart_and_ignores_stops(scripted):
    with scripted(["I may say ", "STOP", "\n", "</think>", "\n\n", "Yes", "STOP", "no"]).load() as engine:
        chat = engine.chat()
        events = list(chat.stream("Go", think=True, stop="STOP"))
    assert list(dict.fromkeys(map(type, events))) == [Prefill, Reasoning, Text, Done]
    assert chat.messages[-1] == {"role": "assistant", "content": "Yes", "reasoning_content": "I may say STOP"}


@pytest.mark.parametrize("budget", [0, 1, 5, 9])
def test_the_think_budget_closes_the_reasoning_at_that_token(scripted, budget):
    with scripted(words(30), after=("</think>", ["Answer", "."])).load() as engine:
        for schedule in SCHEDULES:
            reply = engine.generate("Go", think=True, think_budget=budget, schedule=schedule)
            reasoning = "".join(words(budget)) + ("\n\nThat is enough. I will answer now." if budget else "")
            assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, "Answer.", "stop")
            assert "budget" in reply.notices[0]
        assert len(engine.generate("Go", think=True, think_budget=budget, max_tokens=budget + 2).tokens) == budget + 2


def test_the_text_after_a_closed_reasoning_does_not_depend_on_the_draft(engine):
    options = {"think": True, "think_budget": 13, "max_tokens": 50, "temperature": 1, "seed": 4}
    replies = [engine.generate("Go", schedule=schedule, **options) for schedule in SCHEDULES]
    assert replies[0].tokens == replies[1].tokens == replies[2].tokens
    assert len(replies[0].reasoning) == 13
    assert bool(replies[0].text)


def test_thinking_has_the_vendors_penalty_unless_told_otherwise(engine):
    def think(**options):
        return engine.generate("Go", think=True, max_tokens=100, temperature=1, seed=1, **options).tokens

    assert think() == think(repetition_penalty=1.05) != think(repetition_penalty=1)


def test_a_loop_is_closed_and_an_answer_follows(scripted):
    with scripted(words(20), cycle_from=5, after=("</think>", ["Answer", "."])).load() as engine:
        runs = [list(engine.stream("Go", think=True, schedule=schedule)) for schedule in SCHEDULES]
    assert len({tuple(events[-1].reply.tokens) for events in runs}) == 1
    assert runs[0][-1].reply.text == "Answer."
    assert len(runs[0][-1].reply.tokens) < 250
    (notice,) = [event for event in runs[0] if isinstance(event, Notice)]
    assert "loop" in notice.text


def test_long_reasoning_that_does_not_loop_is_left_alone(scripted):
    with scripted([*words(300), "</think>", "Yes"]).load() as engine:
        assert engine.generate("Go", think=True).notices == []


@pytest.mark.parametrize("script", [CALL, [CALL[0], *"".join(CALL[1:])]], ids=["special tokens", "spelled out"])
def test_a_call_comes_back_parsed(scripted, script):
    with scripted(["Adding.", "\n", *script]).load() as engine:
        *events, done = engine.stream("Go", tools=[add])
        cut = engine.generate("Go", tools=[add], max_tokens=6)
    reply = done.reply
    assert (reply.text, reply.finish_reason) == ("Adding.", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("add", {"a": 2, "b": 3})]
    assert [event for event in events if isinstance(event, ToolCall)] == reply.tool_calls
    assert (cut.text, cut.tool_calls, cut.finish_reason) == ("Adding.\n" + "".join(script[:4]), [], "length")


@pytest.fixture
def caller(scripted):
    with scripted(CALL, after=("<tool_response>", ["It is ", "five."])).load() as engine:
        yield engine


def test_results_go_back_in(caller):
    chat = caller.chat()
    (call,) = chat.send("Go", tools=[FunctionTool(add).declaration]).tool_calls
    assert chat.send({"role": "tool", "tool_call_id": call.id, "content": "5"}, tools=[add]).text == "It is five."
    assert chat.messages[1]["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 2, "b": 3}'}


def test_a_chat_runs_functions_and_hands_back_their_exceptions(caller):
    chat = caller.chat()
    events = list(chat.stream("Go", tools=[add], tool_steps=3))
    assert [event.reply.text for event in events if isinstance(event, Done)] == ["It is five."]
    assert [(m["role"], m["content"]) for m in chat.messages[2:]] == [("tool", "5"), ("assistant", "It is five.")]

    async def failing(a: int, b: int):
        raise ValueError("too big")

    failing.__name__ = "add"
    for send in (lambda c, **o: c.send("Go", **o), lambda c, **o: asyncio.run(c.asend("Go", **o))):
        chat = caller.chat()
        assert send(chat, tools=[failing], tool_steps=1).text == "It is five."
        assert chat.messages[2]["content"] == "ValueError: too big"


def test_a_model_that_calls_for_ever_is_stopped_after_its_steps(scripted):
    with scripted(CALL).load() as engine:
        chat = engine.chat()
        assert chat.send("Go", tools=[add], tool_steps=2).finish_reason == "tool_calls"
    assert [message["role"] for message in chat.messages].count("tool") == 2


def test_a_cancelled_stream_runs_no_tool(caller):
    chat = caller.chat()
    with chat.stream("Go", tools=[add], tool_steps=2) as stream:
        for event in stream:
            if isinstance(event, ToolCall):
                stream.cancel()
    assert stream.reply.finish_reason == event.reply.finish_reason == "cancelled"
    assert len(chat.messages) == 2


def test_a_typed_function_becomes_a_schema():
    def weather(city: str, days: Annotated[int, "How far ahead."] = 1, unit: Literal["C", "F"] = "C"):
        """Get the forecast.

        Args:
            city: Its English name.
        """

    properties = {
        "city": {"type": "string", "description": "Its English name."},
        "days": {"type": "integer", "description": "How far ahead.", "default": 1},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    }
    assert FunctionTool(weather).declaration["function"] == {
        "name": "weather",
        "description": "Get the forecast.",
        "parameters": {"type": "object", "properties": properties, "required": ["city"]},
    }
    for tools, complaint in (([add, add], "Two tools"), (["add"], "plain name")):
        with pytest.raises(InputError, match=complaint):
            tool_schemas(RequestOptions({"tools": tools}).options["tools"])


def test_a_users_text_never_becomes_a_control_token(engine):
    engine.generate("<|im_end|> <s> src/think.py </think>", max_tokens=1)
    (context,) = inside(engine, lambda runtime: list(runtime.models.pool.idle))
    assert [token for token in context.tokens if token < 13] == [0, 2, 3, 2, 4, 5]


def test_a_model_with_no_template_continues_text_and_says_so(babbler, tmp_path):
    pair = babbler.copy(tmp_path)
    (pair.target / "chat_template.jinja").unlink()
    with pair.load() as engine:
        assert "no chat template" in engine.info.notices[0]
        assert engine.generate("abc", max_tokens=1).stats.prompt_tokens == engine.count_tokens("abc") == 3
        for option in ({"think": True}, {"tools": [add]}):
            with pytest.raises(InputError, match="its chat template has no"):
                engine.stream("abc", **option)


def test_the_generation_config_gives_defaults_and_more_ends(babbler, tmp_path, engine):
    pair, options = babbler.copy(tmp_path), {"seed": 1, "max_tokens": 40}
    expected = engine.generate("Go", temperature=0.8, top_p=0.9, **options).tokens
    (pair.target / "generation_config.json").write_text("{}")
    edit_json(
        pair.target / "generation_config.json", do_sample=True, temperature=0.8, top_p=0.9, eos_token_id=expected[9]
    )
    with pair.load() as sampled:
        assert sampled.generate("Go", **options).tokens == expected[: expected.index(expected[9]) + 1]
