"""Replies that fit a grammar, on a model with random weights that would write anything at all."""

import datetime
import json
import math
import random
import re
import shutil
from typing import Literal

import jsonschema
import pydantic
import pytest

from bench.synthetic import draft_values, narrow_values, write_model
from minicpm_edge import Engine, InputError, Notice, Stream
from tests.pairs import DATA, Folders, SteadyCosts, SwingingCosts, at_once, marked, use_costs

RECORD = {
    "type": "object",
    "properties": {"path": {"const": "src/think.py <s> 好🙂"}, "n": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["path", "n"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def wild_pair(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("wild"), narrow_values(num_hidden_layers=2)
    pair = Folders(write_model(folder / "target", config), write_model(folder / "draft", draft_values(config)))
    shutil.copy(DATA / "template.jinja", pair.target / "chat_template.jinja")
    return pair


@pytest.fixture
def wild(wild_pair):
    with wild_pair.load() as engine:
        yield engine


def any_schema(pick, depth=0):
    leaves = [
        {"type": "string", "maxLength": 4},
        {"type": "string", "pattern": "^[0-9]{3}$|^x$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": -5, "maximum": 300},
        {"enum": ["10", 7, "a<b", None]},
        {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 2}, {"type": "null"}]},
        {"$ref": "#/$defs/Flag"},
    ]
    if depth and (depth > 1 or pick.random() < 0.7):
        return pick.choice(leaves)
    if depth and pick.random() < 0.5:
        return {"type": "array", "items": any_schema(pick, depth + 1), "maxItems": 2}
    properties = {name: any_schema(pick, depth + 1) for name in pick.sample("abc", pick.randint(1, 3))}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties)[:2],
        "additionalProperties": False,
    }
    return schema if depth else schema | {"$defs": {"Flag": {"type": "boolean"}}}


@pytest.mark.long
def test_answers_and_strict_calls_fit_random_schemas(wild):
    schemas = [any_schema(random.Random(seed)) for seed in range(24)]
    asks = [
        {"schema": schema} if n % 2 else {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "f"}
        for n, schema in enumerate(schemas)
    ]
    rules = [{}, {"schedule": "off"}, {"schedule": "fixed"}, {"acceptance": "rejection"}, {"top_p": 0.5, "top_k": 9}]
    streams = at_once(wild, [("Go", ask | rules[n % 5] | {"temperature": 1, "seed": n}) for n, ask in enumerate(asks)])
    for schema, ask, reply in zip(schemas, asks, map(Stream.wait, streams), strict=True):
        assert reply.finish_reason == ("stop" if "schema" in ask else "tool_calls")
        jsonschema.validate(json.loads(reply.text) if "schema" in ask else reply.tool_calls[0].arguments, schema)
        assert reply.parsed == (json.loads(reply.text) if "schema" in ask else None)


@pytest.mark.parametrize("more", [{}, {"think": True, "think_budget": 3, "frequency_penalty": 1.5, "logprobs": 2}])
def test_one_seed_gives_one_text_and_forced_text_comes_in_few_rounds(wild, more):
    options = {"schema": RECORD, "temperature": 1, "top_p": 0.9, "seed": 3} | more
    use_costs(wild, SwingingCosts())
    plain, fixed, auto = (wild.generate("Go", schedule=s, **options) for s in ("off", "fixed", "auto"))
    use_costs(wild)
    assert plain.tokens == fixed.tokens == auto.tokens
    assert (plain.parsed["path"], bool(plain.reasoning)) == ("src/think.py <s> 好🙂", bool(more))
    assert auto.stats.rounds < plain.stats.rounds - 15
    for a, b in zip(plain.logprobs or (), auto.logprobs or (), strict=True):
        assert (a.token, a.logprob, a.top[0].token) == (b.token, pytest.approx(b.logprob, abs=1e-3), b.top[0].token)


@pytest.mark.long
def test_layout_is_learned_so_that_a_short_value_and_the_next_key_take_one_round_with_no_draft(demo):
    def ask(text, names):
        fields = {name: {"type": "integer"} for name in names.split()}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        reply = engine.generate(f"As JSON: {text}", schema=schema)
        assert list(reply.parsed) == list(fields)
        return reply.stats

    with Engine.load("demo", draft="none", precision="float32") as engine:
        use_costs(engine, SteadyCosts())
        first = ask("1 apple, 2 pears, 3 plums, 4 figs.", "apples pears plums figs")
        second = ask("5 cats, 6 dogs, 7 hens, 8 goats.", "cats dogs hens goats")
    assert first.tokens_per_round > 2
    assert second.rounds <= 6
    assert second.drafted_tokens - second.accepted_tokens <= 4


def test_regex_choices_grammar_and_a_cut(wild):
    assert re.fullmatch("[0-9]{3}/[a-c]", wild.generate("Go", regex=r"\d{3}/[a-c]", temperature=1).text)
    assert wild.generate("Go", choices=["是", 'a"b'], stop="是").text in ("是", 'a"b')
    assert wild.generate("Go", grammar='start: "x" ("y" | "z")').text in ("xy", "xz")
    cut = wild.generate("Go", schema=RECORD, max_tokens=5)
    assert (cut.finish_reason, cut.parsed) == ("length", None)


def test_a_type_gives_an_instance_or_the_reason_why_not(wild):
    class Note(pydantic.BaseModel):
        tags: set[Literal["a"]] = pydantic.Field(max_length=2)
        day: datetime.date

    assert wild.generate("Go", schema=Note, prefix='{"tags":["a"],"day":"2024-02-29"').parsed == Note(
        tags={"a"}, day="2024-02-29"
    )
    *events, done = wild.stream("Go", schema=Note, prefix='{"tags":[],"day":"2023-02-29"')
    assert (done.reply.parsed, done.reply.text.strip(), events[-1]) == (None, "}", Notice(done.reply.notices[0]))
    assert "day" in done.reply.notices[0]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"schema": {"properties": {"a": {"items": {"not": {"pattern": "a"}}}}}}, "#/properties/a/items.*not"),
        (
            {"schema": {"$ref": "#/$defs/A", "$defs": {"A": {"type": "string", "pattern": "a(?!b)"}}}},
            r"#/\$defs/A.*pattern",
        ),
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        (
            {"schema": {"properties": {"a": {"$ref": "https://example.com/a"}}}},
            r"#/properties/a.*\$ref.*nothing is fetched",
        ),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"schema": {"$ref": "#"}}, r"\$ref"),
        ({"schema": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, "#/properties/a"),
        ({"schema": {"enum": list(range(50_000))}}, "limit"),
        ({"schema": "{}"}, "schema must be"),
        ({"regex": "(?=a)"}, "regex cannot"),
        ({"grammar": "start: missing"}, "grammar cannot"),
        ({"regex": "a", "choices": ["a"]}, "only one"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"name": "f"}], "tool_choice": "g"}, "not among"),
        ({"logit_bias": {"999": 1}}, "Token ids"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_the_call(wild, options, complaint):
    with pytest.raises(InputError, match=complaint):
        wild.stream("Go", **options)


def test_a_matcher_that_fails_is_an_error_and_never_a_stop(wild):
    with pytest.raises(InputError, match="could not be followed"):
        wild.generate("Go", grammar='start: "a" start2\nstart2: /b/ LOOP\nLOOP: /c+/ & /d+/')


def test_with_tools_a_reply_is_calls_or_an_answer_in_which_tags_are_text(scripted):
    call = ["<function", ' name="f">', "<param", ' name="v">', "x", "</param>", "</function>"]
    tools = [{"name": "f", "parameters": {"properties": {"v": {"type": "string"}}}, "strict": True}, {"name": "g"}]
    with scripted(call).load() as engine:
        for options in ({}, {"schema": RECORD}):
            assert len(engine.generate("Go", tools=tools, max_tokens=99, **options).tool_calls) >= 1
        assert engine.generate("Go", tools=tools, tool_choice="none", max_tokens=9).tool_calls == []
    spelled = '<function name="g"></function>'
    with scripted(["x"]).load() as engine:
        reply = engine.generate("Go", tools=tools, schema={"const": spelled.replace('"', "'")}, logit_bias={8: -100})
    assert (reply.parsed, reply.tool_calls) == (spelled.replace('"', "'"), [])


def test_a_cut_token_is_healed(demo):
    assert demo.generate("Goodbye, and see you tomorr", raw=True, max_tokens=1).text == "ow"
    chat = demo.chat()
    assert chat.send("Say: See you tomorrow", prefix="See you tomorr", max_tokens=1).text == "ow"
    assert chat.messages[-1]["content"] == "See you tomorrow"
    assert demo.detokenize(demo.tokenize("a <|im_end|> 好")) == "a <|im_end|> 好"
    assert 2 not in demo.tokenize("<|im_end|>")


def test_a_prefix_follows_reasoning_and_a_last_reply_is_continued_only_if_marked(wild):
    reply = wild.generate("Go", think=True, think_budget=2, prefix="ab", regex="abc")
    assert (reply.text, wild.detokenize(reply.tokens[:-1])[-13:]) == ("c", "</think>\n\nabc")
    history = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "ab"}]
    assert "prefix" in wild.generate(history, max_tokens=1).notices[0]
    assert wild.generate([history[0], history[1] | {"prefix": True}], regex="abc").text == "c"


def test_penalties_and_bias_are_openais_and_logprobs_are_the_models_own(engine):
    options = {
        "presence_penalty": 0.7,
        "frequency_penalty": 0.9,
        "logit_bias": {"78": 2},
        "logprobs": 20,
        "max_tokens": 40,
    }
    use_costs(engine, SwingingCosts())
    reply, used = engine.generate("Go", **options), []
    assert reply.tokens == engine.generate("Go", schedule="off", **options).tokens
    for entry in reply.logprobs:
        scores = {
            o.token: o.logprob + 2 * (o.token == 78) - 0.7 * (o.token in used) - 0.9 * used.count(o.token)
            for o in entry.top
        }
        assert (entry.token, entry.text) == (max(scores, key=scores.get), engine.detokenize([entry.token]))
        assert sum(math.exp(other.logprob) for other in entry.top) == pytest.approx(1, abs=1e-3)
        used.append(entry.token)
    assert used == reply.tokens


def test_a_constrained_answer_is_greedy_unless_a_temperature_is_given_and_its_reasoning_is_sampled(babbler, tmp_path):
    pair = babbler.copy(tmp_path)
    (pair.target / "generation_config.json").write_text('{"do_sample": true, "temperature": 1.0}')
    with pair.load() as engine:

        def replies(**options):
            streams = [engine.stream("Go", regex="[a-h]{6}", seed=seed, **options) for seed in range(4)]
            return [stream.wait() for stream in streams]

        assert len({reply.text for reply in replies()}) == 1
        assert len({reply.text for reply in replies(temperature=1)}) > 1
        for acceptance in ("coupled", "rejection"):
            thought = replies(think=True, think_budget=6, max_tokens=30, acceptance=acceptance, logprobs=9)
            assert len({reply.reasoning for reply in thought}) > 1
            for entry in (entry for reply in thought for entry in reply.logprobs[-7:-1]):
                assert entry.text == next(other.text for other in entry.top if other.text in "abcdefgh")


def test_a_branch_that_cannot_be_enforced_is_named_and_never_leaves_only_a_constant(engine):
    unique = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    with pytest.raises(InputError, match="anyOf/0: uniqueItems"):
        engine.generate("Go", schema={"anyOf": [unique, {"const": "not found"}]})
    (notice,) = engine.generate("Go", schema={"anyOf": [unique, {"type": "integer"}]}, max_tokens=1).notices
    assert "#/anyOf/0" in notice


def test_a_required_call_is_required_only_once(scripted):
    def f():
        return "ok"

    with scripted(marked('<function name="f"></function>'), after=("<tool_response>", ["Done."])).load() as engine:
        reply = engine.chat().send("Go", tools=[f], tool_choice="required", tool_steps=3, max_tokens=60)
    assert (reply.text, reply.finish_reason) == ("Done.", "stop")


def test_after_undo_an_equal_message_is_the_same_request(engine):
    for again in (lambda old: old, lambda old: [old], lambda old: dict(old), lambda old: [dict(old)]):
        (chat := engine.chat()).send("Go", choices=["yes"])
        assert chat.send(again(chat.undo()[0]), max_tokens=9).text == "yes"
