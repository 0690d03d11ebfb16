from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minicpm_edge import Reasoning, Text, ToolCall
from minicpm_edge.api.tools import FunctionTool
from minicpm_edge.text.prompt.declarations import tool_schemas
from minicpm_edge.text.reply.splitter import Splitter


def f(s: str, n: int, x: float, b: bool, items: list[str], o: dict, maybe: str | None = None):
    pass


TOOLS = tool_schemas([FunctionTool(f).declaration])
CALL = '<function name="f"><param name="s">v</param></function>'


def split(chunks, thinking=False, stops=()):
    splitter, pieces = Splitter(thinking, TOOLS, stops), []
    for chunk in chunks:
        pieces += splitter.feed(chunk)
    pieces += splitter.feed("", final=True)
    reasoning, text = ("".join(piece.text for piece in pieces if isinstance(piece, kind)) for kind in (Reasoning, Text))
    return reasoning, text, [piece.arguments for piece in pieces if isinstance(piece, ToolCall)]


FRAGMENTS = [
    CALL,
    CALL,
    '<function name="f">',
    '<function name="g">',
    "<function",
    "</function>",
    '<param name="s">',
    "</param>",
]
FRAGMENTS += [
    "<![CDATA[",
    "]]>",
    "</think>",
    "</th",
    "\n",
    "\n",
    " ",
    "<",
    "STOP",
    "ST",
    "OP",
    "word",
    "<tool_call>",
    "</tool_call>",
    '">',
]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.booleans(),
    st.lists(st.sampled_from(["STOP", "TO", "\n\n", "d<", " "]), max_size=2),
    st.lists(st.integers(0, 200), max_size=8),
)
def test_every_way_of_cutting_gives_the_same_result(reply, thinking, stops, cuts):
    edges = [0, *sorted(cuts), None]
    chunks = [reply[start:end] for start, end in pairwise(edges)]
    assert split(chunks, thinking, stops) == split(reply, thinking, stops) == split([reply], thinking, stops)


@pytest.mark.parametrize(
    "text",
    [
        "Write <function to call one.\n",
        'Start with <function name="f"> and go on.',
        'Cut off: <function name="f"><param name="s">v</par',
        "    indented\n\n<func",
    ],
)
def test_what_is_no_call_stays_text(text):
    assert split(text) == ("", text, [])


def test_calls_leave_no_tags_and_no_layout_in_the_text():
    assert split(f"Let me see.\n{CALL}\n{CALL}\n") == ("", "Let me see.", [{"s": "v"}] * 2)


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("s", "<![CDATA[a</param></function>\nb]]>c]]>", "a</param></function>\nb]]>c"),
        ("s", "null", "null"),
        ("s", " a ", " a "),
        ("s", "007", "007"),
        ("s", "", ""),
        ("n", "3", 3),
        ("n", "3.0", 3),
        ("n", "three", "three"),
        ("x", "-1.5", -1.5),
        ("b", "True", True),
        ("b", "false", False),
        ("items", "['a', 'b']", ["a", "b"]),
        ("o", '{"k": null}', {"k": None}),
        ("o", "__import__('os')", "__import__('os')"),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
    ],
)
def test_arguments_are_typed_by_the_schema(name, written, value):
    ((arguments,),) = split(f'<function name="f"><param name="{name}">{written}</param></function>')[2:]
    assert arguments == {name: value}
    assert type(arguments[name]) is type(value)


def test_stops_apply_to_the_answer_alone():
    assert split("say STOP\n</think>\n\nyes STOP no", True, ["STOP"]) == ("say STOP", "yes ", [])
    assert split("almost STO", False, ["STOP"]) == ("", "almost STO", [])
