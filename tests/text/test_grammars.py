"""What a grammar lets through, byte by byte, as `jsonschema` judges it."""

import ipaddress
import itertools
import json
import random
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from minicpm_edge import InputError
from minicpm_edge.text.grammars.reply import reply_grammar
from minicpm_edge.text.prompt.declarations import tool_schemas
from minicpm_edge.text.reply.calls import parse_call
from tests.pairs import SHARED, needs_shared

BYTES = LLTokenizer("byte")
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
KEYWORDS = "type enum required properties patternProperties propertyNames items oneOf not if $ref pattern format a"
KEYWORDS += " minLength minimum dependencies uniqueItems contains"
ATOMS = [None, True, False, 0, 1, 7, 2.5, "", "a", "b", "ab"]
VALUES = [*ATOMS, [], [1], ["a"], ["a", "a"], ["b", "a"], [1, "a"], {}, {"a": {}}, {"a": {"b": 1}}]
VALUES += [{name: atom} for name in "abc" for atom in ATOMS]
VALUES += [
    dict(zip(names, pair, strict=True)) for names in ("ab", "ba") for pair in itertools.product([1, "a", "b"], repeat=2)
]


def matcher_of(answer=None, tools=(), choice="auto"):
    grammar = reply_grammar(answer, tool_schemas(tools), choice, False, {})
    return LLMatcher(BYTES, grammar.source, log_level=0)


def takes(matcher, text):
    trial, spelled = matcher.deep_copy(), list(text.encode())
    return trial.try_consume_tokens(spelled) == len(spelled) and trial.is_accepting()


def takes_value(matcher, value):
    return takes(matcher, json.dumps(value, ensure_ascii=False))


def call(*arguments):
    return f'<function name="f">{"".join(f"<param name={json.dumps(k)}>{v}</param>" for k, v in arguments)}</function>'


def random_schema(pick, depth=0):
    def inner():
        return random_schema(pick, depth + 1)

    def names():
        return pick.sample("abc", pick.randint(1, 2))

    simple = {
        "type": lambda: pick.choice(["string", "integer", "number", "object", "array", "null", ["string", "integer"]]),
        "enum": lambda: pick.sample(ATOMS, 3),
        "const": lambda: pick.choice(ATOMS),
        "required": names,
        "minimum": lambda: 1,
        "maxLength": lambda: 1,
        "pattern": lambda: pick.choice(["^a", "b$", "(^a$)|(^b$)"]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": ["b"]},
        "propertyNames": lambda: pick.choice([STRING, {"enum": ["a", "b"]}, {"pattern": "^a"}, {"maxLength": 1}]),
        "$ref": lambda: "#/$defs/A",
    }
    nested = dict.fromkeys(["not", "if", "then", "else", "items", "contains", "additionalProperties"], inner)
    nested |= dict.fromkeys(["oneOf", "anyOf", "allOf"], lambda: [inner(), inner()])
    nested |= dict.fromkeys(["properties", "dependentSchemas"], lambda: {name: inner() for name in names()})
    makers = simple if depth > 1 else simple | nested
    weights = [3 if name in ("oneOf", "properties", "type", "not") else 1 for name in makers]
    schema = {
        name: makers[name]() for name in pick.choices(list(makers), weights, k=pick.randint(1, 2 if depth else 3))
    }
    if depth:
        return False if pick.random() < 0.05 else schema
    return schema | {"$defs": {"A": {"type": ["object", "string"], "required": ["a"], "items": {"$ref": "#/$defs/A"}}}}


def random_text(matcher, pick):
    """A reply that the grammar allows, or None if it came out too long."""
    matcher, text = matcher.deep_copy(), bytearray()
    while not matcher.is_accepting():
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:128].nonzero()[
            0
        ]
        if len(text) > 300 or not len(allowed):
            return None
        usual = [byte for byte in allowed if byte in b'abc17</p>"]}'] if pick.random() < 0.9 else []
        text.append(pick.choice(usual or allowed))
        matcher.consume_token(text[-1])
    return text.decode()


def test_no_value_gets_through_that_its_schema_forbids(seeds=range(250)):
    fitting = taken = 0
    for schema in (random_schema(random.Random(seed)) for seed in seeds):
        try:
            matcher, validator = matcher_of(("schema", schema)), jsonschema.Draft202012Validator(schema)
        except InputError:
            continue
        for value in VALUES:
            fits, gets_through = validator.is_valid(value), takes_value(matcher, value)
            assert fits or not gets_through, (schema, value)
            fitting, taken = fitting + fits, taken + gets_through
    assert taken > 0.8 * fitting > 3000


@pytest.mark.parametrize("end", ["min", "max"])
@pytest.mark.parametrize("what", ["imum", "Length", "Items"])
def test_not_turns_a_limit_round_exactly(end, what):
    schema = {"not": {end + what: 1}}
    matcher, validator = matcher_of(("schema", schema)), jsonschema.Draft202012Validator(schema)
    assert [value for value in VALUES if takes_value(matcher, value)] == list(filter(validator.is_valid, VALUES))


def test_every_strict_call_is_read_back_as_arguments_that_fit(seeds=range(120)):
    checked = 0
    for pick in map(random.Random, seeds):
        schema = random_schema(pick) | {"type": "object", "properties": {n: random_schema(pick, 1) for n in "ab"}}
        tools = [{"name": "f", "parameters": schema, "strict": True}]
        matcher_of(None, [tools[0] | {"strict": False}], "one")  # A loose tool never fails.
        try:
            matcher = matcher_of(None, tools, "one")
        except InputError:
            continue
        for text in filter(None, (random_text(matcher, pick) for _ in range(3))):
            parsed = parse_call(text, tool_schemas(tools), {"f"})
            assert jsonschema.Draft202012Validator(schema).is_valid(parsed.arguments), (schema, text)
            checked += bool(parsed.arguments)
    assert checked > 30


@settings(max_examples=150)
@given(
    st.recursive(
        st.sampled_from([*ATOMS, "#", "object", "(", -1, 1e300]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(KEYWORDS.split()),
                inner,
                max_size=3,
            )
        ),
    ).filter(lambda schema: isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict))
)
def test_a_malformed_schema_is_refused_and_a_loose_tool_never_is(schema):
    assert takes(
        matcher_of(None, [{"name": "g"}, {"name": "f", "parameters": schema}], "required"), call().replace('"f"', '"g"')
    )
    for ask in ((("schema", schema),), (None, [{"name": "f", "parameters": schema, "strict": True}])):
        try:
            matcher_of(*ask)
        except InputError as error:
            assert str(error).endswith(".")


@needs_shared
def test_few_public_schemas_are_refused_and_no_invalid_instance_is_taken():
    cases, refused, taken = list(map(json.loads, (SHARED / "schemas/sample.jsonl").open())), 0, []
    for case in cases:
        try:
            matcher = matcher_of(("schema", case["schema"]))
        except InputError:
            refused += 1
            continue
        taken += [(test["valid"], takes_value(matcher, test["data"])) for test in case["tests"]]
    assert (False, True) not in taken
    assert refused <= 0.03 * len(cases)
    assert taken.count((True, False)) < 0.03 * taken.count((True, True))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Litter(pydantic.BaseModel):
    kind: Literal["litter"] = "litter"
    pets: "list[Annotated[Cat | Litter, pydantic.Field(discriminator='kind')]]"


def of_type(hint):
    return pydantic.TypeAdapter(hint).json_schema()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of_type(Path), "a/b", 1),
        (of_type(ipaddress.IPv4Network), "10.0.0.0/8", None),
        (of_type(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {}),
        (of_type(Litter), {"pets": [{"kind": "litter", "pets": [{"kind": "cat"}]}]}, {"pets": [{}]}),
        ({"properties": {"a": {"$ref": "#", "required": ["b"]}, "b": {}}}, {"a": {"b": 1}}, {"a": {"a": {}, "b": 1}}),
        (of_type(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
        (of_type(set[Literal["a", "b"]]), ["b", "a"], ["a", "a"]),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 1_700_000_000_000_000_001, 2**63),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, -2.5, "1"),
        (STRING | {"format": "starts_with", "pattern": "^a\\..*"}, "a.b", "b"),
        (STRING | {"pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@\w+$"}, "a.b@c", "a..b@c"),
        (STRING | {"pattern": r"^(?=.{1,3}$)[a-z]+$"}, "abc", "abcd"),
        (STRING | {"format": "uri-reference"}, "../a?b=c#d", "a b"),
        ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"x": 1}, {"x": "1"}),
        ({"anyOf": [{"not": {}}, STRING]}, "a", None),
        (STRING | {"not": {"enum": ["ab", "c"]}}, "a", "ab"),
        ({"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"name": "n", "strict": True, "schema": INTEGER}, 1, {}),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": INTEGER}}, 1, {}),
    ],
)
def test_what_generators_write(schema, good, bad):
    matcher = matcher_of(("schema", schema))
    assert takes_value(matcher, good)
    assert not takes_value(matcher, bad)


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"properties": {"a": STRING, "b": INTEGER}, "required": ["b"]}, [("b", 1), ("a", "x")], [("a", "x")]),
        ({"properties": {"a": STRING}, "additionalProperties": False}, [("a", "x")], [("a", "x"), ("a", "y")]),
        ({"additionalProperties": INTEGER}, [("any", 1), ("other", 2)], [("any", "x")]),
        ({"type": "object"}, [("any", "bare text"), ("other", "[1]")], [("a b ", 1)]),
        ({"patternProperties": {"^n": INTEGER}, "additionalProperties": False}, [("n1", 1)], [("m", 1)]),
        ({"properties": {"a": {"pattern": "(^yes$)|(^no$)"}}}, [("a", "no")], [("a", "zzzzno")]),
        ({"properties": {"a": {"enum": ["x", "long"], "minLength": 2}}}, [("a", "long")], [("a", "x")]),
        ({"properties": {"a": {"enum": ["x", "y"], "pattern": "y"}}}, [("a", "y")], [("a", "x")]),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [("b", 1)], [("c", 1)]),
        ({"properties": {f"p{n}": INTEGER for n in range(70)}}, [("p69", 1), ("p0", 2)], [("p69", "x")]),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_constrained_call_takes_what_its_schema_allows_in_any_order(parameters, good, bad, strict):
    matcher = matcher_of(None, [{"name": "f", "parameters": parameters, "strict": strict}], "required")
    assert takes(matcher, call(*good))
    assert not takes(matcher, call(*bad))


def test_a_loose_tool_is_constrained_as_far_as_it_can_be():
    odd = {"a": STRING | {"pattern": "^x(?!y)"}, "b": {"type": "array", "items": INTEGER, "uniqueItems": True}}
    tool = {"name": "f", "parameters": {"properties": odd | {"c": {"$ref": "elsewhere"}}, "required": ["a", "b"]}}
    matcher = matcher_of(None, [tool], "required")
    assert takes(matcher, call(("b", "[1, 2]"), ("a", "x"), ("c", 1)))
    assert not takes(matcher, call(("b", '["x"]'), ("a", "x")))
    with pytest.raises(InputError, match="#/properties/a"):
        matcher_of(None, [tool | {"strict": True}], "required")


def chained(count, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": links | {f"d{count}": STRING}}


def strict(parameters, count=1):
    return None, [{"name": f"f{n}", "parameters": parameters, "strict": True} for n in range(count)]


@pytest.mark.parametrize(
    ("ask", "limit"),
    [
        ([("schema", chained(2000, lambda ref: {"items": ref}))], "levels"),
        ([("grammar", "start: %json" + json.dumps(chained(2000, lambda ref: ref)))], "levels"),
        (strict(chained(8, lambda ref: {"anyOf": [ref] * 6})), "parts"),
        ([("schema", {"properties": dict.fromkeys(map(str, range(9000)), True)})], "names under properties"),
        ([("regex", "a?" * 40_000)], "repeats"),
        ([("regex", "(?i)" + r"[\s\S]" * 500)], "repeats"),
        ([("schema", {"pattern": "a?" * 40_000})], "repeats"),
        ([("grammar", "start: " + '"a"? ' * 30_000)], "repeats"),
        ([("grammar", f'start: C\nA: "a"?\nB: {"A " * 1000}\nC: {"B " * 30}')], "repeats"),
        ([("grammar", "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(12_000)))], "rules"),
        (strict({}, 10_000), "tools"),
        ([("schema", {"name": "string", "age": "integer"})], "limits nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_much_work_is_refused_before_llguidance_sees_it(ask, limit):
    with pytest.raises(InputError, match=limit):
        matcher_of(*ask)
