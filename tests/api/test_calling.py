"""A chat's own tools and options, approving calls, their results, and the engine that speaks a script."""

import asyncio
import datetime
import sys
import threading

import pytest
from pydantic import BaseModel, Field

from minicpm_edge import ContextError, Done, Error, InputError, Notice, Reasoning, Text, ToolCall, ToolResult
from minicpm_edge.testing import ScriptedEngine, call
from tests.terminal import run


def double(n: int) -> int:
    return 2 * n


async def events_of(stream):
    return [event async for event in stream]


def results_in(events):
    return [(event.status, event.text) for event in events if isinstance(event, ToolResult)]


@pytest.mark.parametrize("reads_async", [False, True])
@pytest.mark.parametrize("asks_async", [False, True])
def test_a_refusal_costs_one_call_and_not_the_turn(reads_async, asks_async):
    def approve(asked):
        return {1: True, 2: False, 3: "Too large.", 4: None}[asked.arguments["n"]]

    async def later(asked):
        return approve(asked)

    engine = ScriptedEngine([*(call("double", n=n) for n in (1, 2, 3, 4)), call("triple")], "Two.")
    stream = engine.chat(tools=[double], approve=later if asks_async else approve).stream("Go")
    events = asyncio.run(events_of(stream)) if reads_async else list(stream)
    statuses, texts = zip(*results_in(events), strict=True)
    assert statuses == ("ok", "refused", "refused", "refused", "error")
    assert texts[0] == "2"
    assert "did not allow" in texts[1]
    assert texts[2] == "Too large."
    assert stream.wait().text == "Two."
    assert [message["content"] for message in engine.requests[1].messages[2:]] == list(texts)
    assert [type(event) for event in events if isinstance(event, Done | Text)][-2:] == [Text, Done]


def test_the_hook_cannot_be_passed_by_and_its_failure_runs_nothing():
    def forbidden():
        raise SystemExit

    chat = ScriptedEngine(*[call("forbidden"), "No."] * 2, call("forbidden")).chat(
        tools=[forbidden], approve=lambda asked: False
    )
    chat.send("Go", approve=None, tool_steps=1)
    chat.retry(approve=None, tools=[forbidden])
    with pytest.raises(ZeroDivisionError):
        chat.send("Again", approve=lambda asked: 1 / 0)
    assert [message.get("tool_calls") for message in chat.messages[-2:]] == [None, None]


def test_a_chats_options_lie_under_each_turns_and_are_not_saved(tmp_path):
    engine = ScriptedEngine(*"abaa")
    chat = engine.chat(tools=[double], tool_steps=2, temperature=0.5, choices=["a"])
    chat.send("1")
    chat.send("2", temperature=None, regex="b", tools=[])
    chat.options["temperature"] = 0.1
    chat.send("3")
    chat.save(tmp_path / "chat.json")
    engine.load_chat(tmp_path / "chat.json", seed=1).send("4")
    assert [(r.tools, {k: v for k, v in r.options.items() if k != "tools"}) for r in engine.requests] == [
        (["double"], {"temperature": 0.5, "choices": ("a",)}),
        ([], {"regex": "b"}),
        (["double"], {"temperature": 0.1, "choices": ("a",)}),
        ([], {"seed": 1}),
    ]
    with pytest.raises(InputError, match="Did you mean approve"):
        engine.chat(aprove=print)


def test_cancelling_stops_an_async_tool_and_the_history_says_so():
    async def wait():
        threading.Thread(target=stream.cancel).start()
        await asyncio.sleep(60)

    chat = ScriptedEngine([call("wait"), call("double", n=1)]).chat(tools=[wait, double], tool_steps=1)
    ((status, text),) = results_in(stream := chat.stream("Go"))
    assert (status, stream.reply.finish_reason, chat.messages[-1]["content"]) == ("stopped", "cancelled", text)


def test_a_result_is_whole_if_it_fits_and_is_else_cut_to_leave_room_for_an_answer(scripted):
    script = [f'<function name="read"><param name="size">{size}</param></function>' for size in (500, 5_000_000, 900)]

    def read(size: int):
        return "租" * (size // 3)

    with scripted(script, has_marker=False).load(max_context=2000) as engine:
        chat = engine.chat(tools=[read], tool_steps=1)
        whole, huge, last = (text for _, text in results_in(chat.stream("Go")))
    assert whole == "租" * 166
    assert huge == f"{'租' * huge.count('租')}\n[Cut: these are the first {huge.count('租')} of 1,666,666 characters.]"
    assert huge.count("租") > last.count("租") > 40


def test_a_stream_can_be_waited_on_before_during_and_after_reading():
    class Answer(BaseModel):
        n: int

    async def main():
        return await asyncio.gather(engine.stream("a", schema=Answer), engine.stream("b"))

    engine = ScriptedEngine('{"n": 1}', "Two", "Three words here", ContextError("Full."))
    first, second = asyncio.run(main())
    next(events := iter(stream := engine.stream("c")))
    assert (first.parsed, second.text, stream.wait().text) == (Answer(n=1), "Two", "Three words here")
    assert stream.wait() is stream.reply
    assert next(events) == Text("Three")
    with pytest.raises(ContextError, match="Full"):
        engine.stream("d").wait()


def test_a_script_obeys_limits_and_cancelling_and_says_when_it_has_run_out():
    parts = [Reasoning("Hm."), "Yes, 好。", Notice("Note."), call("f", a=1)]
    engine = ScriptedEngine(parts, "one two three", "word " * 90, max_context=100, seconds_per_token=0.001)
    reply = engine.generate("Go")
    assert (reply.reasoning, reply.text, reply.notices) == ("Hm.", "Yes, 好。", ["Note."])
    assert (reply.finish_reason, reply.tool_calls) == ("tool_calls", [ToolCall(parts[3].id, "f", {"a": 1})])
    assert ((cut := engine.generate("Go", max_tokens=2)).text, cut.finish_reason) == ("one two", "length")
    with pytest.raises(ContextError):
        engine.generate("word " * 100)
    slow = ScriptedEngine("word " * 90, seconds_per_token=0.05).stream("Go")
    slow.cancel()
    assert slow.wait().finish_reason == "cancelled"
    engine.generate("Go", max_tokens=1)
    with pytest.raises(Error, match="no reply for request 4"):
        engine.generate("Go")


def test_a_script_and_plain_files_import_nothing_heavy():
    program = """
import sys
from minicpm_edge import read_documents
from minicpm_edge.testing import ScriptedEngine
ScriptedEngine("Hi").chat().send(str(read_documents(sys.argv[1])))
print(*{"mlx", "numpy", "mcp", "pypdfium2", "anydoc", "lxml", "olefile", "bs4", "pathspec"} & sys.modules.keys())"""
    assert run("-c", program, __file__, command=[sys.executable]).stdout == "\n"


class Invoice(BaseModel):
    due: datetime.date
    total: float = Field(alias="Total")


@pytest.mark.parametrize(
    "reply", [Invoice(due="2026-03-01", Total=9.5), {"Total": 9.5, "due": datetime.date(2026, 3, 1)}], ids=type
)
def test_a_script_takes_a_value_as_a_reply(reply):
    found = ScriptedEngine([Reasoning("Hm."), reply]).generate("Go", schema=Invoice)
    assert found.parsed == Invoice(due="2026-03-01", Total=9.5)


@pytest.mark.parametrize(
    ("reply", "options", "complaint"),
    [
        ("maybe", {"choices": ["yes", "no"]}, "reply 1, 'maybe', .* not one of the choices"),
        ("Sure!", {"schema": Invoice}, "not JSON"),
        ({"due": "2026-03-01"}, {"schema": Invoice}, "'Total' is a required property"),
        ({"n": "1"}, {"schema": {"properties": {"n": {"type": "integer"}}}}, r"at \$\.n: '1' is not of type"),
    ],
)
def test_a_script_cannot_give_what_the_request_forbids(reply, options, complaint):
    with pytest.raises(InputError, match=complaint):
        ScriptedEngine(reply).generate("Go", **options)


def test_a_script_may_call_a_tool_be_cut_or_follow_a_prefix_under_a_constraint():
    engine = ScriptedEngine(call("double", n=1), "yes please", "es")
    assert engine.generate("Go", choices=["yes"], tools=[double]).finish_reason == "tool_calls"
    assert engine.generate("Go", choices=["yes please"], max_tokens=1).finish_reason == "length"
    assert engine.generate("Go", choices=["yes"], prefix="y").text == "es"
    with pytest.raises(InputError, match="cannot hold"):
        ScriptedEngine({"a": object()})
