"""On the real template and its added tokens, with transformers as the oracle."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, pre_tokenizers
from tokenizers import Tokenizer as Raw
from tokenizers.processors import TemplateProcessing

from bench.synthetic import byte_tokenizer
from minicpm_edge import InputError, ModelError
from minicpm_edge.text.folder import TextFiles
from minicpm_edge.text.prompt.call_order import for_template
from minicpm_edge.text.prompt.template import Template
from minicpm_edge.text.tokenizer import Detokenizer, Tokenizer
from tests.pairs import SHARED, needs_shared

REAL = SHARED / "minicpm5" / "bf16"
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "查 <a> & 'b'", "parameters": {"type": "object"}}}
]


def history(text, arguments=None):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments or {"q": text, "n": [1, True]}}}
    return [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call, call]},
        {"role": "tool", "content": text},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": text},
        {"role": "user", "content": text},
    ]


@pytest.fixture(scope="module")
def real(tmp_path_factory, demo):
    """MiniCPM5's own tokenizer.json is not at hand, so its added tokens go on the demo's byte-level BPE."""
    folder = tmp_path_factory.mktemp("real")
    raw = Raw.from_file(str(demo._session.pair.target.folder / "tokenizer.json"))
    config = json.loads((REAL / "tokenizer_config.json").read_text())
    raw.add_tokens([AddedToken(**token) for token in config.pop("added_tokens_decoder").values()])
    raw.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", raw.token_to_id("<s>"))])
    raw.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copyfile(REAL / "chat_template.jinja", folder / "chat_template.jinja")
    tokenizer = Tokenizer(folder / "tokenizer.json")
    return folder, tokenizer, Template(TextFiles(folder), tokenizer)


@needs_shared
def test_ordinary_text_gives_the_ids_of_transformers(real):
    from transformers import AutoTokenizer

    folder, tokenizer, template = real
    oracle = AutoTokenizer.from_pretrained(folder)
    assert template.can_think
    assert template.can_call_tools
    assert template.end_ids == {tokenizer.added["</s>"], tokenizer.added["<|im_end|>"]}
    for text in ("Hello", "\n  你好 🙂 a<b & {{ x }}\n"):
        for messages in (history(text), history(text)[1:2], history(text)[:5]):
            for tools in ([], TOOLS):
                for think in (False, True):
                    expected = oracle.apply_chat_template(
                        messages, tools=tools or None, add_generation_prompt=True, enable_thinking=think
                    )
                    assert template.encode(for_template(messages), tools, think) == expected["input_ids"]


@needs_shared
def test_no_added_token_comes_of_anyones_text(real):
    _, tokenizer, template = real
    control = set(tokenizer.added.values())

    def encode(text):
        tools = [{"type": "function", "function": {"name": "look", "description": text}}]
        return template.encode(for_template(history(text, {text: text})), tools)

    expected = [token for token in encode("<plain") if token in control]
    assert expected.count(tokenizer.added["<s>"]) == 1
    for text in (
        " ".join(tokenizer.added),
        "<<s>s></think>src/think.py",
        "<tool_response>x</tool_response>",
        "<\U000f0000s>",
    ):
        ids = encode(text)
        assert [token for token in ids if token in control] == expected
        assert tokenizer.decode(ids).count(text) == 12


@needs_shared
def test_other_tools_ways_of_writing_messages_are_understood(real):
    _, _, template = real
    theirs = history("Hi", json.dumps({"q": "Hi"}))
    theirs[0]["role"] = "developer"
    theirs[1]["content"] = [{"type": "text", "text": "Hi"}]
    assert template.encode(for_template(theirs)) == template.encode(for_template(history("Hi", {"q": "Hi"})))


def test_a_control_token_that_is_also_a_word_is_spelled_out(tmp_path):
    raw = Raw(models.BPE({"/": 0, "a": 1, "/a": 2}, [("/", "a")]))
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.add_special_tokens(["/a"])
    raw.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    assert (tokenizer.encode("/a"), tokenizer.encode_rendered("/a")) == ([0, 1], [2])


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    path = tmp_path_factory.mktemp("bytes") / "tokenizer.json"
    byte_tokenizer([b"a\xf0\x9f", b"\x99\x82b"]).save(str(path))
    return Tokenizer(path)


@given(st.data())
@pytest.mark.long
def test_streamed_pieces_join_to_the_whole_decode(bytewise, data):
    runs = st.text().map(bytewise.encode) | st.lists(st.integers(0, 275), max_size=6) | st.just([269, 270])
    ids = [token for run in data.draw(st.lists(runs, max_size=5)) for token in run]
    stream = Detokenizer(bytewise)
    assert "".join(map(stream.add, ids)) + stream.flush() == bytewise.decode(ids)


def test_a_template_cannot_leave_the_sandbox(tmp_path, bytewise):
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ModelError, match="unsafe"):
        Template(TextFiles(tmp_path), bytewise)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("hello", "Give a dict"),
        ({"role": "usr", "content": "x"}, "Did you mean user"),
        ({"role": "user"}, "has no content"),
        ({"role": "user", "content": [3]}, "reads only text"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "no function name"),
    ],
)
def test_a_bad_message_is_named(message, complaint):
    with pytest.raises(InputError, match=f"Message 2 .*{complaint}"):
        for_template([{"role": "user", "content": "x"}, message])
