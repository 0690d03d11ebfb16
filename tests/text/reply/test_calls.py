"""Calls as the model really writes them, and arguments as schemas really declare them."""

import json

import pytest

from minicpm_edge import Text, ToolCall
from minicpm_edge.text.prompt.declarations import tool_schemas
from minicpm_edge.text.reply.splitter import Splitter

ZIP = {"$defs": {"Zip": {"type": "string"}, "Place": {"properties": {"v": {"type": "string"}}}}}


def read(text, tool=None):
    tool = tool or {"name": "f", "parameters": {"properties": {"v": {"type": "string"}, "n": {"type": "integer"}}}}
    splitter = Splitter(False, tool_schemas([tool]))
    said = [piece for letter in text for piece in splitter.feed(letter)] + splitter.feed("", final=True)
    return "".join(p.text for p in said if isinstance(p, Text)), [p.arguments for p in said if isinstance(p, ToolCall)]


def value_of(written, tool):
    return read(f'<function name="f"><param name="v">{written}</param></function>', tool)[1][0]["v"]


@pytest.mark.parametrize(
    "written",
    [
        "<function name='f'><param name='v'>a&b</param></function>",
        '<function  name = "f" >\n<param name = "v" >a&amp;b</param >\n</function>',
        '<function name="f"><arguments><param name="v">a&#38;b</param></arguments></function>',
        '<tool_call>\n<function name="f"><param name="v"><![CDATA[a&b]]></param></function>\n</tool_call>\n',
        '<functionname="f" id="1"><paramname="v">a<![CDATA[&]]>b</param></function>',
        '<function name="f"><param name="v">a&b\n</function>',
        '<function name="f"><param name="v"><![CDATA[a&]]><![CDATA[b]]></function>',
        '<function name="f"><param name="arguments">{"v": "a&b"}</param></function>',
        '<function name="f"><param name="v">a&b</param><param name="v">again</param></function>',
    ],
)
def test_what_sglang_or_vllm_takes_for_a_call_is_one(written):
    assert read(f"So:\n{written}") == ("So:", [{"v": "a&b"}])


def test_a_mention_of_a_call_does_not_swallow_the_call():
    text = 'I use <function name="f"> now.\n<function name="f"><param name="v">1<param name="n">2</function>'
    assert read(text) == ('I use <function name="f"> now.', [{"v": "1", "n": 2}])


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"v": {"$ref": "#/$defs/Zip"}}},
        {"properties": {"v": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}}},
        {"properties": {"v": {"anyOf": [{"const": "10115"}, {"const": "2"}]}}},
        {"properties": {"v": {"allOf": [{"$ref": "#/$defs/Zip"}]}}},
        {"properties": {"v": {"enum": ["10115", 3]}}},
        {"properties": {"v": {"pattern": "^[0-9]+$"}}},
        {"$ref": "#/$defs/Place"},
        {"oneOf": [{"$ref": "#/$defs/Place"}, {"properties": {"n": {}}}]},
        {"additionalProperties": {"type": "string"}},
        {"patternProperties": {"^v": {"type": "string"}}},
    ],
)
def test_a_zip_code_stays_a_string_wherever_the_schema_says_so(key, parameters):
    assert value_of("10115", {"name": "f", key: parameters | ZIP}) == "10115"


@pytest.mark.parametrize(
    "written", ["NaN", "[Infinity]", "1e99999", '["\\ud83d"]', "[" * 3000, "{1: b'x'}", "9" * 5000]
)
def test_arguments_are_always_valid_json(written):
    value = value_of(written, {"name": "f", "parameters": {"properties": {"v": {"$ref": "#/properties/v"}}}})
    assert json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode()) in (written, ["\ufffd"])


def test_the_client_packages_declarations_give_one_schema():
    import mcp.types
    import ollama

    parameters = {"type": "object", "properties": {"v": {"type": "string"}}}
    function = {"name": "files/read it", "description": "Reads.", "parameters": parameters}
    for tool in (
        {"type": "function", **function},
        {"name": "files/read it", "description": "Reads.", "input_schema": parameters, "cache_control": {}},
        mcp.types.Tool(name="files/read it", description="Reads.", inputSchema=parameters),
        ollama.Tool(function=function),
    ):
        assert tool_schemas([tool]) == {"files/read it": {"type": "function", "function": function}}
