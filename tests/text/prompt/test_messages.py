"""A history from any client package gives the prompt of the plain one."""

import json

import pytest

from minicpm_edge import ContextError, InputError
from minicpm_edge.text.prompt.call_order import NOT_RUN, for_template
from tests.pairs import inside

ASK = {"role": "user", "content": "Sum?"}
CALLS = [{"id": i, "type": "function", "function": {"name": i, "arguments": '{"a": 1}'}} for i in ("f", "g")]
REPLY = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": CALLS}
PLAIN = [ASK, REPLY, {"role": "tool", "content": "one"}, {"role": "tool", "content": "two"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def from_openai():
    from openai.types.chat import ChatCompletionMessage

    results = [{"role": "tool", "tool_call_id": i, "content": text} for i, text in (("g", "two"), ("f", "one"))]
    return [ASK, ChatCompletionMessage(**REPLY), *results]


def from_responses():
    return [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Sum?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        *({"type": "function_call", "id": "x", "call_id": c["id"], **c["function"]} for c in CALLS),
        *({"type": "function_call_output", "call_id": i, "output": text} for i, text in (("g", "two"), ("f", "one"))),
    ]


def from_anthropic():
    from anthropic.types import TextBlock, ThinkingBlock, ToolUseBlock

    blocks = [ThinkingBlock(type="thinking", thinking="Hm.", signature="s"), TextBlock(type="text", text="So.")]
    blocks += [ToolUseBlock(type="tool_use", id=i, name=i, input={"a": 1}) for i in ("f", "g")]
    results = [("g", [{"type": "text", "text": "two"}]), ("f", "one")]
    parts = [{"type": "tool_result", "tool_use_id": i, "content": content} for i, content in results]
    return [ASK, {"role": "assistant", "content": blocks}, {"role": "user", "content": parts}]


def from_ollama():
    from ollama import Message

    calls = [{"function": {"name": name, "arguments": {"a": 1}}} for name in ("f", "g")]
    results = [Message(role="tool", tool_name=name, content=text) for name, text in (("g", "two"), ("f", "one"))]
    return [ASK, Message(role="assistant", content="So.", thinking="Hm.", tool_calls=calls), *results]


def with_inline_reasoning():
    return [ASK, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSo.", "tool_calls": CALLS}, *PLAIN[2:]]


@pytest.mark.parametrize("kept", [from_openai, from_responses, from_anthropic, from_ollama, with_inline_reasoning])
def test_it_is_the_plain_history_and_can_be_saved_and_sent(engine, tmp_path, kept):
    assert for_template(kept()) == for_template(PLAIN)
    engine.chat(messages=kept()).save(tmp_path / "chat.json")
    reply = engine.load_chat(tmp_path / "chat.json").send("More", max_tokens=1)
    assert (reply.stats.prompt_tokens, reply.notices) == (engine.count_tokens([*PLAIN, ASK]), [])


def test_parts_and_results_keep_their_edges_and_their_places():
    parts = [{"type": "text", "text": "12"}, {"type": "text", "text": "7"}]
    history = [{"role": "user", "content": parts}, REPLY, {"role": "tool", "tool_call_id": "g", "content": ["12", "7"]}]
    assert [message["content"] for message in for_template(history)] == ["12\n7", "So.", NOT_RUN, '["12", "7"]']


@pytest.mark.parametrize(
    ("old", "notice"),
    [
        ({"role": "tool", "content": "half \ud83d"}, "half a character"),
        ({"role": "user", "content": [IMAGE]}, "image_url"),
        ({"role": "tool", "content": [IMAGE]}, "image_url"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, "not a JSON object"),
        ({"role": "user", "content": "word " * 600_000}, "left out"),
        ({"role": "assistant", "content": "", "reasoning_content": "word " * 600_000}, "left out"),
    ],
)
def test_nothing_old_fails_later_turns_or_is_dropped_in_silence(engine, tmp_path, old, notice):
    (tmp_path / "chat.json").write_text(json.dumps([ASK, old]))
    assert notice in " ".join(engine.load_chat(tmp_path / "chat.json").send("More", max_tokens=1).notices)


def test_a_new_image_is_refused_by_name(engine):
    with pytest.raises(InputError, match="image_url"):
        engine.generate([{"role": "user", "content": [IMAGE]}])


def test_trimming_keeps_as_many_recent_turns_as_fit(babbler):
    turn = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Yo."}]
    with babbler.load(max_context=1024) as engine:
        reply = engine.chat(system="x" * 500, messages=turn * 17).send("And?", max_tokens=1)
        assert 0 <= 1023 - reply.stats.prompt_tokens < engine.count_tokens(turn * 2) - engine.count_tokens(turn)


HUGE = "word " * 600_000


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([ASK], {"tools": [{"name": "f", "description": HUGE}]}),
        ([ASK, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": HUGE}}]}, ASK], {}),
        ([{"role": "user", "content": ""}] * 100_000, {}),
        ([ASK], {"prefix": HUGE}),
    ],
)
def test_what_cannot_fit_is_refused_without_being_tokenized(babbler, monkeypatch, messages, options):
    with babbler.load(max_context=1024) as engine:
        monkeypatch.setattr(engine._session.prompter.tokenizer, "encode", None)
        with pytest.raises(ContextError):
            engine.generate(messages, **options)


def test_deep_nesting_and_endless_stops_are_refused_by_name(engine, tmp_path):
    deep = json.loads("[" * 600 + "]" * 600)
    (tmp_path / "chat.json").write_text(json.dumps([ASK | {"extra": deep}]))
    for call, complaint in (
        (lambda: engine.stream("Go", tools=[{"name": "f", "parameters": {"enum": deep}}]), "nested"),
        (lambda: engine.stream([ASK | {"extra": deep}]), "nested"),
        (lambda: engine.load_chat(tmp_path / "chat.json"), "nested"),
        (lambda: engine.stream("Go", stop=[f"z{n}" for n in range(2000)]), "up to 1,024"),
        (lambda: engine.chat().save(tmp_path / ("长" * 90 + ".json")), "Cannot write"),
        (lambda: engine.chat().save("a\0b"), "Cannot write"),
        (lambda: engine.load_chat("a\0b"), "Cannot read"),
    ):
        with pytest.raises(InputError, match=complaint):
            call()


def test_a_chat_that_could_not_be_opened_does_not_replace_one_that_can(engine, tmp_path, monkeypatch):
    engine.chat(messages=[ASK]).save(tmp_path / "chat.json")
    monkeypatch.setattr("minicpm_edge.text.prompt.saved.MAX_JSON_BYTES", 1000)
    with pytest.raises(InputError, match="at most"):
        engine.chat(system="长" * 400).save(tmp_path / "chat.json")
    assert engine.load_chat(tmp_path / "chat.json").messages == [ASK]


def test_a_late_turn_tokenizes_no_more_than_an_early_one(engine, monkeypatch):
    tokenizer, chat, read = engine._session.prompter.tokenizer, engine.chat(system="Brief."), []
    encode = tokenizer.encode_rendered
    monkeypatch.setattr(tokenizer, "encode_rendered", lambda text: read.append(len(text)) or encode(text))
    sizes = []
    for turn in range(12):
        chat.send("More", max_tokens=3, think=turn % 4 == 3)
        sizes.append(sum(read))
        read.clear()
    assert max(sizes[8:]) <= max(sizes[2:8]) + 2
    (context,) = inside(engine, lambda scheduler: list(scheduler.models.pool.idle))
    whole = engine._session.prompter.template.encode(for_template(chat.messages[:-1]), think=True)
    assert context.tokens[: len(whole)] == whole
