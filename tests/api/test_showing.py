"""The model is shown what constrains its answer."""

import json

import pydantic
import pytest

from minicpm_edge.runtime.prompter import Prompter
from tests.terminal import invoke


class Town(pydantic.BaseModel):
    name: str = pydantic.Field(description="Its name in 中文, with no <|im_end|>", max_length=4)


SCHEMA = Town.model_json_schema()
TOOL = {"name": "f", "parameters": {"type": "object"}}


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that is read."""
    seen, prepare = [], Prompter.prepare

    def watched(self, request):
        prepared = prepare(self, request)
        seen.append(prepared.prompt)
        return prepared

    monkeypatch.setattr(Prompter, "prepare", watched)
    return seen


def test_the_schema_and_the_choices_follow_the_question_as_text(engine, prompts):
    plain = engine.generate("Where?", max_tokens=1)
    reply = engine.generate("Where?", schema=Town, max_tokens=1)
    engine.generate("Where?", choices=["here", "那里"], max_tokens=1)
    _, with_schema, with_choices = map(engine.detokenize, prompts)
    assert json.JSONDecoder().raw_decode(with_schema, with_schema.index("{"))[0]["properties"] == {
        "name": {k: v for k, v in SCHEMA["properties"]["name"].items() if k != "title"}
    }
    assert "中文" in with_schema
    assert with_choices.index("Where?") < with_choices.index('"here", "那里"')
    end = engine._session.prompter.tokenizer.added["<|im_end|>"]
    assert prompts[1].count(end) == prompts[0].count(end)
    assert engine.count_tokens("Where?", schema=Town) == reply.stats.prompt_tokens > plain.stats.prompt_tokens


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Where?", {"schema": Town, "show_schema": False}),
        ("Where?", {"schema": Town, "raw": True}),
        ([20, 21], {"schema": Town}),
        ("Where?", {"schema": {"type": "object"}}),
        ("Where?", {"schema": Town, "tools": [TOOL], "tool_choice": "required"}),
        (f"Where? {json.dumps(SCHEMA, indent=2, sort_keys=True)}", {"schema": {"name": "t", "schema": SCHEMA}}),
        ([{"role": "system", "content": repr(SCHEMA)}, {"role": "user", "content": "Where?"}], {"schema": Town}),
        ("Yes, no or maybe?", {"choices": ["yes", "no", "maybe"]}),
    ],
)
def test_it_is_left_out(engine, prompt, options):
    free = {name: options[name] for name in options.keys() & {"raw", "tools"}}
    assert engine.generate(prompt, max_tokens=1, **options).stats.prompt_tokens == engine.count_tokens(prompt, **free)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("The name and the title?", {"schema": Town}),
        ("He said yes, and she said no.", {"choices": ["yes", "no"]}),
        ("Eyes, nose?", {"choices": ["yes", "no"]}),
        ("?", {"choices": ["+", "-"]}),
    ],
)
def test_words_that_happen_to_be_there_do_not_count(engine, prompt, options):
    assert engine.count_tokens(prompt, **options) > engine.count_tokens(prompt)


def test_what_came_before_stays_cached_and_the_history_stays_as_it_was(engine, prompts):
    chat, document = engine.chat(system="Be brief."), "A long document. " * 10
    first = chat.send("Hello", max_tokens=3)
    second = chat.send(document, schema=Town, max_tokens=3)
    third = chat.retry(choices=["a", "b"])
    assert second.stats.cached_tokens >= first.stats.prompt_tokens
    assert third.stats.cached_tokens >= first.stats.prompt_tokens + len(engine.tokenize(document))
    assert chat.messages[-2] == {"role": "user", "content": document}
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    history = [{"role": "user", "content": "Where?"}, called, {"role": "tool", "content": "Oslo"}]
    for length in (1, 3):
        engine.generate(history[:length], schema=Town, tools=[TOOL], max_tokens=1)
    assert prompts[-1][: len(prompts[-2]) - 8] == prompts[-2][:-8]


def test_a_prompt_that_fits_never_fails_for_the_schema(babbler):
    with babbler.load(max_context=400) as engine:
        for prompt, choices in (("Which?", [f"label {n}" for n in range(90)]), ("x" * 350, ["a", "b"])):
            reply = engine.generate(prompt, choices=choices)
            assert reply.text in choices
            assert reply.stats.prompt_tokens == engine.count_tokens(prompt)
            assert "no room" in reply.notices[0]


def test_the_flag(babbler):
    shown, hidden = (
        json.loads(invoke("run", *babbler.flags, "--json", "--choices", "a,b", *flag, "Go"))["stats"]
        for flag in ([], ["--no-show-schema"])
    )
    assert shown["prompt_tokens"] > hidden["prompt_tokens"]
