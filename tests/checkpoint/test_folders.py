"""Model folders as people bring them. Whatever is wrong is named before any weight is read."""

import json
import os

import mlx.core as mx
import pytest

from bench.synthetic import draft_values, narrow_values, target_values, write_hollow_model, write_model
from minicpm_edge import Engine, InputError, ModelError
from minicpm_edge.checkpoint import catalog, configs
from minicpm_edge.checkpoint.memory import context_limit
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.shapes import draft_shapes
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.models.cache import token_bytes
from minicpm_edge.options import Sampling
from tests.pairs import SHARED, edit_json, needs_shared

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture
def pair(babbler, tmp_path):
    return babbler.copy(tmp_path)


def edit_tensors(folder, **changes):
    arrays = mx.load(str(folder / WEIGHTS)) | changes
    mx.eval(arrays)
    mx.save_safetensors(str(folder / WEIGHTS), {name: array for name, array in arrays.items() if array is not None})


def shard(folder):
    arrays = mx.load(str(folder / WEIGHTS))
    placed = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(sorted(arrays))}
    for file in set(placed.values()):
        mx.save_safetensors(str(folder / file), {name: arrays[name] for name in arrays if placed[name] == file})
    (folder / WEIGHTS).unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": placed}))


def setting(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def writing(name, text):
    return lambda folder: (folder / name).write_text(text)


DAMAGE = {
    "part-1.safetensors is missing": lambda f: (shard(f), (f / "part-1.safetensors").unlink()),
    "truncated": lambda f: os.truncate(f / WEIGHTS, (f / WEIGHTS).stat().st_size - 1),
    "truncated or damaged at 0 bytes": writing(WEIGHTS, ""),
    "Git LFS pointer, not the weights": writing(WEIGHTS, "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    f"lacks the tensor {NORM}": lambda f: edit_tensors(f, **{NORM: None}),
    r"has shape \[3\], but its config calls for \[64\]": lambda f: edit_tensors(f, **{NORM: mx.ones(3)}),
    "is I32": lambda f: edit_tensors(f, **{NORM: mx.ones(64, mx.int32)}),
    "no place for": lambda f: edit_tensors(f, **{"model.layers.0.self_attn.q_proj.bias": mx.ones(3)}),
    "config.json is not valid JSON": writing("config.json", "{"),
    "does not hold a JSON object": writing("config.json", "[]"),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "lacks the key hidden_size": setting(hidden_size=None),
    "lacks the key rope_theta": setting(rope_theta=None),
    "rope_theta twice": setting(rope_parameters={"rope_theta": 7}),
    "hidden_size = '64'": setting(hidden_size="64"),
    "model_type = 'gemma'": setting(model_type="gemma"),
    "RoPE scaling, rope_scaling": setting(rope_scaling={"rope_type": "yarn", "factor": 4}),
    "RoPE scaling, rope_parameters": setting(rope_parameters={"partial_rotary_factor": 0.5}),
    "hidden_act = 'gelu'": setting(hidden_act="gelu"),
    "sliding_window = 128": setting(sliding_window=128),
    "model_file": setting(model_file="run_me.py"),
    "GPTQ checkpoint": setting(quantization_config={"quant_method": "gptq"}),
    "GGUF checkpoint": lambda f: ((f / WEIGHTS).rename(f / "m.gguf"), (f / "config.json").unlink()),
    "pickle checkpoint": lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"),
    "outside its folder": writing(INDEX, json.dumps({"weight_map": {NORM: f"../draft/{WEIGHTS}"}})),
    "no tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "tokenizer.json is damaged": writing("tokenizer.json", "{}"),
    "chat template .* is not valid": writing("chat_template.jinja", "{% if %}"),
    "top_p must be": writing("generation_config.json", '{"top_p": 7}'),
    "newer minicpm-edge": writing("conversion.json", '{"format_version": 2}'),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_bad_folder_is_named_before_any_weight_is_read(pair, complaint):
    DAMAGE[complaint](pair.target)
    steps = []
    with pytest.raises(ModelError, match=complaint) as caught:
        pair.load(progress=steps.append)
    assert str(pair.target) in str(caught.value)
    assert not steps


def test_a_draft_and_a_target_in_each_others_place(pair):
    with pytest.raises(ModelError, match="is a DSpark draft, not a model"):
        Engine.load(pair.draft)
    with pytest.raises(ModelError, match="is a model, not a DSpark draft"):
        pair.load(draft=pair.target)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"num_hidden_layers": 5}, "5 layers.* has 3 layers"),
        ({"vocab_size": 384}, "of 384.* of 320"),
        ({"hidden_size": 128}, "of 128.* of 64"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_with_both_values(pair, tmp_path, change, complaint):
    with pytest.raises(ModelError, match=complaint):
        pair.load(draft=write_model(tmp_path / "other", draft_values(narrow_values(**change))))


def test_a_model_larger_than_memory(tmp_path):
    huge = write_hollow_model(tmp_path / "huge", target_values(intermediate_size=2**21))
    with pytest.raises(ModelError, match=r"needs .* GB of memory, and this machine can give it"):
        Engine.load(huge, precision="native")


@pytest.mark.parametrize(
    "change",
    [
        shard,
        writing("._model.safetensors", "\0\5\26\7"),
        writing(INDEX, json.dumps({"weight_map": {NORM: "model-00001-of-00002.safetensors"}})),
        setting(rope_theta=None, rope_parameters={"rope_theta": 5000000, "rope_type": "default"}),
        setting(auto_map={"AutoModel": "absent.Model"}),
        lambda f: (f / "config.json").write_text((f / "config.json").read_text(), encoding="utf-16"),
    ],
    ids=["shards", "sidecar", "stale index", "transformers 5", "auto_map", "utf-16"],
)
def test_harmless_differences_change_nothing(pair, engine, change):
    change(pair.target)
    with pair.load() as other:
        assert other.generate("Go", max_tokens=40).tokens == engine.generate("Go", max_tokens=40).tokens


def test_names_folders_and_bad_arguments(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pair.target.rename("4bit")
    with Engine.load("./4bit") as engine:
        assert "runs without one" in engine.info.notices[0]
    for model, complaint in (
        ("4-bit", "Did you mean 4bit"),
        ("./absent", "does not exist"),
        ("4bit/chat_template.jinja", "is a file"),
    ):
        with pytest.raises(ModelError, match=complaint):
            Engine.load(model)
    for options in ({"precision": "half"}, {"draft_bits": 5}, {"max_context": 131073}, {"revision": "main"}):
        with pytest.raises(InputError, match=next(iter(options))):
            Engine.load("./4bit", **options)


@pytest.mark.parametrize(
    ("bits", "gibibytes", "least", "most"),
    [(4, 8, 32768, 32768), (8, 8, 15360, 16384), (None, 8, 4096, 4096), (None, 16, 32768, 32768)],
)
def test_the_default_context_follows_memory(tmp_path, bits, gibibytes, least, most):
    config = target_values(**{"quantization": {"group_size": 64, "bits": bits}} if bits else {})
    folders = write_hollow_model(tmp_path / "t", config), write_hollow_model(tmp_path / "d", draft_values(config))
    pair = fetch_pair(*folders, None, HubSettings(), print)
    sizes = pair.weight_bytes(MlxKernels(as_float32=False), 4), token_bytes(pair.configs, 2), gibibytes * 2**30
    assert least <= context_limit(None, 131072, *sizes) <= most
    assert context_limit(131072, 131072, *sizes) == 131072


@needs_shared
@pytest.mark.parametrize(("name", "size"), [("4bit", 1.42e9), ("8bit", 2.67e9), ("bf16", 5.03e9)])
def test_the_real_configs_are_accepted_and_get_the_real_draft(tmp_path, name, size):
    real = SHARED / "minicpm5"
    folders = [write_hollow_model(tmp_path / n, configs.read_config(real / n).values) for n in (name, "draft")]
    pair = fetch_pair(*folders, None, HubSettings(), print)
    assert catalog.draft_for(pair.target.config) == catalog.MINICPM5_DRAFT
    assert pair.target.nbytes == pytest.approx(size, rel=0.01)
    assert (pair.target.parameters, pair.draft.parameters) == (2_516_756_480, 323_776_001)
    assert pair.target.config.rope_theta == pair.draft.config.rope_theta == 5e6
    shapes = json.loads((real / "draft" / "tensor_shapes.json").read_text())
    assert draft_shapes(pair.draft.config) == {tensor: tuple(shape) for tensor, shape in shapes.items()}
    assert configs.generation_defaults(configs.read_config(real / "bf16")) == (
        Sampling(temperature=1.0, top_p=0.95),
        {1, 130073},
    )
