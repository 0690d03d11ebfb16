"""The ways that text files and configs are really saved, with transformers as the oracle."""

import json

import mlx.core as mx
import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from minicpm_edge.text.folder import TextFiles
from minicpm_edge.text.prompt.template import Template
from tests.pairs import edit_json

MESSAGES = [
    {"role": "user", "content": "ab COVID  a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "a"},
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.content }}<|end|> {% endfor %}"


def bos_in_the_older_file(folder):
    edit_json(folder / "tokenizer_config.json", bos_token=None)
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))


def tokens_only_in_the_config(folder):
    table = {
        "269": {"content": "<|end|>", "special": True, "rstrip": True},
        "270": {"content": "COVID", "special": False},
    }
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=table)


def named_templates_with_a_training_tag(folder):
    (folder / "chat_template.jinja").unlink()
    tagged = TEMPLATE.replace("{{ m.content }}", "{%- generation %}{{ m.content }}{% endgeneration -%}")
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=[{"name": "rag", "template": "x"}, {"name": "default", "template": tagged}],
    )


def a_space_before_the_first_word_alone(folder):
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate("\u2581abCOVID")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>", AddedToken("<|end|>", lstrip=True)])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    "change",
    [
        bos_in_the_older_file,
        tokens_only_in_the_config,
        named_templates_with_a_training_tag,
        a_space_before_the_first_word_alone,
    ],
)
def test_the_prompt_has_the_ids_that_transformers_gives(babbler, tmp_path, change):
    from transformers import AutoTokenizer

    folder = babbler.copy(tmp_path).target
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    change(folder)
    files = TextFiles(folder)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, add_generation_prompt=True)[
        "input_ids"
    ]
    assert Template(files, files.tokenizer()).encode(MESSAGES) == expected


def test_a_stored_head_is_used_though_the_config_says_tied(babbler, engine, tmp_path):
    pair = babbler.copy(tmp_path)
    edit_json(pair.target / "config.json", tie_word_embeddings=True)
    with pair.load() as tied:
        assert tied.generate("Go", max_tokens=5).tokens == engine.generate("Go", max_tokens=5).tokens


def test_float32_weights_run_as_stored_still_leave_room_for_one_context(babbler, tmp_path, either_kernels):
    pair = babbler.copy(tmp_path)
    arrays = mx.load(str(babbler.target / "model.safetensors"))
    mx.save_safetensors(
        str(pair.target / "model.safetensors"), {name: a.astype(mx.float32) for name, a in arrays.items()}
    )
    edit_json(pair.target / "config.json", max_position_embeddings=1024)
    with pair.load(precision="native", draft="none") as engine:
        assert [engine.generate([20] * 800, max_tokens=1).stats.cached_tokens for _ in range(2)] == [0, 799]
