"""Python functions as tools, and a history that is whole however a turn ends."""

import asyncio
import dataclasses
import datetime
import enum
import functools
import json
from typing import Annotated, Literal, NotRequired, TypedDict

import pydantic
import pytest

from minicpm_edge import InputError, ToolCall, ToolError
from minicpm_edge.api.results import result_text
from minicpm_edge.api.tools import FunctionTool
from minicpm_edge.text.prompt.call_order import NOT_RUN
from tests.pairs import marked, scripted_pair


class Level(enum.IntEnum):
    LOW = 1


class Place(pydantic.BaseModel):
    zip: str = pydantic.Field(description="Five digits.")


@dataclasses.dataclass
class Point:
    x: int


class Loose(TypedDict):
    a: int
    b: NotRequired[str]


def taking(hint):
    def tool(value):
        return value

    tool.__annotations__ = {"value": hint, "return": "OnlyForTypeCheckers"}
    return FunctionTool(tool)


@pytest.mark.parametrize(
    ("hint", "given", "received"),
    [
        (Level, 1, Level.LOW),
        (Place | None, {"zip": "10115"}, Place(zip="10115")),
        (Point, {"x": 1}, Point(1)),
        (datetime.date, "2024-02-29", datetime.date(2024, 2, 29)),
        (list[Loose] | None, [{"a": 1}], [{"a": 1}]),
        (set[int], [1], {1}),
        ("NotImportedHere", [1], [1]),
    ],
)
def test_a_function_gets_the_type_that_it_asks_for(hint, given, received):
    found = taking(hint).run({"value": given})
    assert (found, type(found)) == (received, type(received))


@pytest.mark.parametrize(("hint", "arguments"), [(Literal["a"], {"value": "b"}), (int, {"value": {}}), (int, {"x": 1})])
def test_bad_arguments_go_back_to_the_model_and_the_function_is_not_run(hint, arguments):
    with pytest.raises(ToolError, match=r"^Error: tool was not run\. "):
        taking(hint).run(arguments)


def test_the_model_sees_every_field_and_description():
    def find(db, where: Place, json: Annotated[str, pydantic.Field(description="A query.")], _n: int = None, **more):  # noqa: RUF013
        """Find things.

        Args:
            where: The place, which goes on
                to a second line.
        """
        return db, json, _n, more

    tool = FunctionTool(functools.partial(find, "mine"))
    shown = json.dumps(tool.declaration)
    assert all(part in shown for part in ('"find"', "Five digits.", "A query.", "goes on to a second line."))
    assert tool.declaration["function"]["parameters"]["required"] == ["where", "json"]
    assert tool.run({"where": {"zip": "1"}, "json": "q", "_n": None, "k": 1}) == ("mine", "q", None, {"k": 1})
    with pytest.raises(InputError, match="parameter value of the tool tool"):
        taking(asyncio.Lock)


def test_whatever_is_returned_goes_back_as_text_or_json():
    results = [Place(zip="1"), {(1, 2): Point(1)}, [float("nan"), {3}], b"\x89PNG\0", "\ud83d", None]
    assert list(map(result_text, results)) == [
        '{"zip": "1"}',
        '{"1,2": {"x": 1}}',
        "[null, [3]]",
        "[5 bytes of binary data, which cannot be shown]",
        "�",
        "null",
    ]


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    script = [f'<function name="step"><param name="n">{n}</param></function>' for n in (1, 2)]
    with scripted_pair(
        tmp_path_factory.mktemp("twice"), script, has_marker=False, after=("<tool_response>", ["Done."])
    ).load() as engine:
        yield engine


def answered(chat):
    """The results in the history, which must be one for each call."""
    calls = [call["id"] for message in chat.messages for call in message.get("tool_calls", ())]
    assert calls == [message["tool_call_id"] for message in chat.messages if message["role"] == "tool"]
    return [message["content"] for message in chat.messages if message["role"] == "tool"]


@pytest.mark.parametrize(("ending", "kept"), [("cancel", ["1"]), ("break", []), ("interrupt", ["1"])])
def test_however_a_turn_ends_each_call_has_its_result_or_is_gone(twice, ending, kept):
    def step(n: int):
        if ending == "cancel":
            stream.cancel()
        if n == 2:
            raise KeyboardInterrupt
        return n

    chat = twice.chat()
    with (
        pytest.raises(KeyboardInterrupt)
        if ending == "interrupt"
        else (stream := chat.stream("Go", tools=[step], tool_steps=1))
    ):
        for event in chat.stream("Go", tools=[step], tool_steps=1) if ending == "interrupt" else stream:
            if ending == "break" and isinstance(event, ToolCall):
                break
    assert answered(chat) == kept
    chat.send("Again", max_tokens=1)
    assert answered(chat) == kept


def test_calls_that_the_caller_passes_over_are_closed(twice):
    chat = twice.chat()
    chat.send("Go", tools=[{"name": "step"}])
    chat.send("Never mind", max_tokens=1)
    assert answered(chat) == [NOT_RUN] * 2


def test_an_async_tool_runs_under_a_blocked_loop_and_is_cancelled_with_its_task(twice):
    async def main():
        waiting, seen = asyncio.Event(), []

        async def step(n: int):
            if seen.count(2):
                waiting.set()
                await asyncio.sleep(60)
            seen.append(n)
            return n

        assert twice.chat().send("Go", tools=[step], tool_steps=1).text == "Done."
        chat = twice.chat()
        task = asyncio.create_task(chat.asend("Go", tools=[step], tool_steps=1))
        await waiting.wait()
        task.cancel()
        await asyncio.wait([task])
        assert (seen, answered(chat), len(asyncio.all_tasks())) == ([1, 2], [], 1)

    asyncio.run(main())


def test_a_call_that_ends_unclosed_reasoning_is_returned_and_a_mention_is_not(scripted):
    call = '<function name="step"></function>'
    with scripted(["Not ", call, " yet.", "\n", *marked(call)]).load() as engine:
        reply = engine.generate("Go", think=True, tools=[{"name": "step"}])
    assert (reply.reasoning, len(reply.tool_calls), reply.finish_reason) == (f"Not {call} yet.", 1, "tool_calls")


def test_a_turn_that_ends_inside_its_reasoning_gets_an_answer(scripted):
    with scripted(["Hm."], after=("</think>", ["Yes."])).load() as engine:
        reply = engine.generate("Go", think=True)
    assert reply.reasoning == "Hm."
    assert reply.text == "Yes."
    assert "no answer" in reply.notices[0]


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ('<function name="Step"><param name="n">1</param></function>', "Step"),
        ('<function name="step"><param name="n">1</param>', "malformed_call"),
        ("<function=step>\n<parameter=n>1</parameter>\n</function>", "malformed_call"),
        ('<tool_call>\n{"name": "step"}\n</tool_call>', "malformed_call"),
        ('Write `<param name="n">` after <function name="step">, then close it.', None),
    ],
)
def test_a_miscall_is_never_a_finished_answer_and_the_model_is_told(scripted, written, name):
    def step(n: int):
        raise AssertionError

    with scripted(
        marked(written) if name == "Step" else [written], after=("<tool_response>", ["Sorry."])
    ).load() as engine:
        reply, chat = engine.generate("Go", tools=[step]), engine.chat()
        chat.send("Go", tools=[step], tool_steps=1)
    assert ([call.name for call in reply.tool_calls], reply.finish_reason) == (
        ([name], "tool_calls") if name else ([], "stop")
    )
    assert [f"no tool {name}" in result for result in answered(chat)] == ([True] if name else [])


def test_running_out_of_steps_is_said_and_a_retry_has_the_same_tools(scripted):
    def step():
        return "ok"

    with scripted(marked('<function name="step"></function>')).load() as engine:
        chat = engine.chat()
        for reply in (chat.send("Go", tools=[step], tool_steps=2), chat.retry()):
            assert "`tool_steps` ran out" in reply.notices[-1]
            assert answered(chat) == ["ok", "ok"]
        assert chat.retry(tools=[]).finish_reason == "stop"


def test_a_history_is_read_as_it_was_sent_and_tools_in_another_order_stay_warm(engine):
    def history(value):
        call = {"id": "1", "function": {"name": "f", "arguments": {"v": value}}}
        turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
        return [{"role": "user", "content": "Go"}, *turn]

    assert engine.count_tokens(history(True)) == engine.count_tokens(history(1)) + len("true") - 1
    fields = {"a": {"type": "string", "description": "A."}, "b": {"type": "integer"}}
    tools = [{"name": "f", "parameters": {"type": "object", "properties": fields}}, {"name": "g"}]
    chat = engine.chat()
    first = chat.send("Go", tools=tools, max_tokens=2)
    shuffled = json.loads(json.dumps(tools[::-1], sort_keys=True))
    assert chat.send("More", tools=shuffled, max_tokens=1).stats.cached_tokens > first.stats.prompt_tokens
