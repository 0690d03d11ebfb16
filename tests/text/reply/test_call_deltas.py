import json

from hypothesis import given, settings
from hypothesis import strategies as st

from minicpm_edge import ToolCall
from minicpm_edge.text.reply.call_deltas import CallDeltas
from minicpm_edge.text.reply.calls import parse_call

KINDS = {"s": {"type": "string"}, "o": {"type": ["string", "null"]}, "n": {"type": "integer"}, "l": {"type": "array"}}
TOOLS = {"f": {"function": {"name": "f", "parameters": {"properties": KINDS}}}}
BITS = ["a", "好", " ", "\n", '"', "\\", "1", "null", "[1, 2]", "]", "]]", ">", "&amp;", "&", "<", "<b>", "#"]
VALUES = st.lists(st.sampled_from(BITS), max_size=8).map("".join)
PARAMS = st.tuples(
    st.sampled_from([*KINDS, "other"]), VALUES, st.sampled_from(["{}", "<![CDATA[{}]]>", "\n<![CDATA[{}]]>\n"])
)


@settings(max_examples=300)
@given(st.lists(PARAMS, max_size=3), st.integers(1, 5))
def test_the_pieces_always_add_up_to_the_call(params, step):
    text = "".join(f'<param name="{name}">{form.format(value)}</param>\n' for name, value, form in params)
    text, deltas = f'<function name="f">{text}</function>', CallDeltas(TOOLS, set())
    parsed = parse_call(text, TOOLS)
    pieces = [piece for end in range(20, len(text), step) for piece in deltas.grew(text[:end])]
    *last, call = deltas.ended(ToolCall("id", "f", parsed.arguments))
    assert {piece.id for piece in pieces + last} == {call.id}
    assert json.loads("".join(piece.arguments for piece in pieces + last)) == parsed.arguments


def test_a_long_value_is_parsed_few_times():
    text, deltas = '<function name="f"><param name="s"><![CDATA[' + "word " * 20_000, CallDeltas(TOOLS, set())
    pieces = [piece for end in range(0, len(text), 5) for piece in deltas.grew(text[:end])]
    assert len(pieces) < 700
    assert sum(len(piece.arguments) for piece in pieces) > 98_000
