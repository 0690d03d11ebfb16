"""The model is shown what constrains its answer."""

import json
from typing import Literal

import pydantic
import pytest

from minicpm_edge.runtime.prompter import Prompter
from minicpm_edge.text.prompt.outline import outline
from tests.pairs import SHARED, needs_shared, session_of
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
    assert (
        "Where?\n\nAnswer in JSON with these fields:\n- name (string, maxLength 4): Its name in 中文, with"
        in with_schema
    )
    assert with_choices.index("Where?") < with_choices.index('"here", "那里"')
    end = session_of(engine).prompter.tokenizer.added["<|im_end|>"]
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
        labels = [f"label {n}" for n in range(90)]
        for prompt, choices in (("Which?", labels), ("Which?", labels[:9]), ("x" * 350, ["a", "b"])):
            reply = engine.generate(prompt, choices=choices)
            assert reply.text in choices
            assert reply.stats.prompt_tokens == engine.count_tokens(prompt)
            assert "no space" in reply.notices[0]


def test_the_flag(babbler):
    shown, hidden = (
        json.loads(invoke("run", *babbler.flags, "--json", "--choices", "a,b", *flag, "Go"))["stats"]
        for flag in ([], ["--no-show-schema"])
    )
    assert shown["prompt_tokens"] > hidden["prompt_tokens"]


def test_an_outline_says_all_or_gives_way_to_the_json():
    class Trip(pydantic.BaseModel):
        """A journey."""

        stops: list[Town] = pydantic.Field(description="In order")
        mode: Literal["car", "火车"] | None = None

    class Tree(pydantic.BaseModel):
        children: list["Tree"]

    class Either(pydantic.BaseModel):
        place: Town | Trip

    assert outline(Trip.model_json_schema()).splitlines() == [
        "Answer in JSON (object): A journey.",
        "- stops (array, of (object)): In order",
        "  - name (string, maxLength 4): Its name in 中文, with no <|im_end|>",
        '- mode (string, optional, enum ["car", "火车"], default null, nullable true)',
    ]
    assert [outline(s) for s in (Tree.model_json_schema(), Either.model_json_schema(), {"type": "integer"})] == [
        None
    ] * 3


@needs_shared
def test_no_public_schema_loses_its_fields_descriptions():
    outlined = 0
    for line in (SHARED / "schemas" / "sample.jsonl").read_text().splitlines():
        schema = json.loads(line)["schema"]
        if isinstance(schema, dict) and (text := outline(schema)):
            outlined += 1
            fields = [field for field in schema.get("properties", {}).values() if isinstance(field, dict)]
            assert all(field.get("description", "") in text for field in fields)
    assert outlined > 200
