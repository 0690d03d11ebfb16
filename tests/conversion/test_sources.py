"""A source is used whole or refused by name, as other tools leave it; and what is loaded again is checked again."""

import json
import random
import resource
import shutil

import gguf
import mlx.core as mx
import numpy as np
import pytest

from bench import gguf_files
from bench.synthetic import narrow_values, write_model
from minicpm_edge import Engine, ModelError
from minicpm_edge.checkpoint.gguf_files import pick
from minicpm_edge.checkpoint.shapes import is_matrix
from minicpm_edge.conversion.readers.gguf_model import GgufModel
from tests.conversion.foreign import write_packed
from tests.pairs import DATA, edit_json
from tests.terminal import invoke

REQUEST = {"max_tokens": 1, "logprobs": 3}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("small"), narrow_values(intermediate_size=256, num_hidden_layers=1))
    shutil.copy(DATA / "template.jinja", folder / "chat_template.jinja")
    return folder


@pytest.fixture
def gguf_with(small, tmp_path, monkeypatch):
    def write(metadata, finish=gguf_files._finish):
        def with_metadata(writer):
            for key, value in metadata.items():
                writer.kv_data[0].pop(key, None)
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            finish(writer)

        monkeypatch.setattr(gguf_files, "_finish", with_metadata)
        return gguf_files.write_gguf(small, tmp_path / "m.gguf")

    return write


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("llama.rope.scaling.factor", 4.0, "rope.scaling.factor"),
        ("llama.rope.scale_linear", 4.0, "scale_linear"),
        ("llama.rope.scaling.type", "yarn", "yarn"),
        ("llama.attention.sliding_window", 64, "sliding_window"),
        ("llama.logit_scale", 0.5, "logit_scale"),
        ("llama.attention.head_count", [4, 2], "num_attention_heads"),
        ("general.sampling.temp", "hot", "temperature"),
        ("tokenizer.ggml.tokens", [f"t{n}" for n in range(999)], "tokenizer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_ggufs_setting_that_cannot_be_used_is_named(gguf_with, tmp_path, key, value, complaint):
    with pytest.raises(ModelError, match=complaint):
        invoke("convert", gguf_with({key: value}), tmp_path / "out")


def test_neutral_settings_finders_files_and_the_hubs_names_are_taken(small, gguf_with, tmp_path):
    heads = json.loads((small / "config.json").read_text())["num_attention_heads"]
    gguf_with({"llama.rope.scaling.factor": 1.0, "llama.attention.head_count": [heads], "general.sampling.temp": 0.5})
    (tmp_path / "._m.gguf").write_bytes(b"\0\5\x16\7")
    invoke("convert", tmp_path, tmp_path.with_name(f"{tmp_path.name}-out"))
    with Engine.load(tmp_path.with_name(f"{tmp_path.name}-out"), draft="none") as engine:
        assert engine.info.sampling["temperature"] == 0.5
    listing = ["M-UD-Q4_K_XL.gguf", "M-Q8_0.gguf", "M-UD-Q8_0.gguf", "M.i1-Q2_K.gguf"]
    wanted = {"UD-Q4_K_XL": 0, "q4_k_xl": 0, "Q8_0": 1, "UD-Q8_0": 2, "i1-Q2_K": 3}
    assert {word: listing.index(*pick(word, listing, "repo")) for word in wanted} == wanted


def test_a_flipped_bit_in_a_header_is_an_error_of_ours_or_harmless(gguf_with):
    path, pick = gguf_with({}), random.Random(0)
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    length = whole.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    refused = []
    for at in [*range(length, length + 8), *pick.sample(range(header), 40)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << pick.randrange(8)]) + whole[at + 1 :])
        try:
            GgufModel(path)
        except ModelError as error:
            refused.append(str(error))
    assert all("damaged (it" in error for error in refused[:8])
    assert len(refused) > 20


def test_ollamas_parameters_are_used_and_its_other_layers_are_named(small, tmp_path, monkeypatch):
    manifest = tmp_path / "manifests/registry.ollama.ai/library/mini/latest"
    for folder in (manifest.parent, tmp_path / "blobs"):
        folder.mkdir(parents=True)
    gguf_files.write_gguf(small, tmp_path / "blobs/model")
    (tmp_path / "blobs/params").write_text('{"repeat_penalty": 1.2}')
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))

    def convert(*kinds):
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": kind} for kind in kinds]
        manifest.write_text(json.dumps({"layers": layers}))
        invoke("convert", "ollama:mini", tmp_path / "out")

    for kind in ("adapter", "system"):
        with pytest.raises(ModelError, match=kind):
            convert("model", kind)
    convert("model", "params", "template")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["repetition_penalty"] == 1.2


def test_a_packed_models_extra_tensor_is_named(small, tmp_path):
    write_packed(small, tmp_path / "in", "awq")
    mx.eval(tensors := mx.load(str(tmp_path / "in/model.safetensors")))
    mx.save_safetensors(str(tmp_path / "in/model.safetensors"), tensors | {"model.q_norm.weight": mx.ones(4)})
    with pytest.raises(ModelError, match="q_norm"):
        invoke("convert", tmp_path / "in", tmp_path / "out")


def write_lora(folder, shapes, rank=2, prefix="base_model.model.", more=()):
    """In PEFT's layout, on every matrix but the embedding."""
    numbers, tensors = np.random.default_rng(rank), dict(more)
    for name, shape in shapes.items():
        if is_matrix(shape) and "embed" not in name:
            for half, size in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                tensors[f"{prefix}{name[:-7]}.lora_{half}.weight"] = mx.array(numbers.normal(0, 0.05, size), mx.float32)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), tensors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 4}))
    return folder


def odds(engine):
    return [entry.logprob for entry in engine.generate("Go", **REQUEST).logprobs[0].top]


def odds_of(model, **options):
    with Engine.load(model, draft="none", precision="float32", **options) as engine:
        return odds(engine)


def test_adapters_as_peft_leaves_them_load_with_few_descriptors(babbler, engine, tmp_path):
    shapes, (soft, hard) = engine._session.pair.target.shapes, resource.getrlimit(resource.RLIMIT_NOFILE)
    expected = odds_of(babbler.target, adapter=write_lora(tmp_path / "plain", shapes))
    assert expected != odds(engine)
    head = {"base_model.model.lm_head.base_layer.weight": mx.zeros(shapes["lm_head.weight"])}
    layouts = [{"prefix": ""}, {"prefix": "_orig_mod.base_model.model."}, {"more": head}]
    adapters = [write_lora(tmp_path / str(n), shapes, **layout) for n, layout in enumerate(layouts)]
    with open(__file__) as next_free:
        resource.setrlimit(resource.RLIMIT_NOFILE, (next_free.fileno() + 12, hard))
    try:
        assert [odds_of(babbler.target, adapter=adapter) for adapter in adapters] == [expected] * 3
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_what_changes_while_an_engine_is_unloaded_is_loaded_whole_or_refused(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert = ["convert", small, tmp_path / "m", "--force", "--no-report", "--no-calibrate", "--bits"]
    invoke(*convert, 4)
    with Engine.load("./m", draft="none") as plain:
        shapes = plain._session.pair.target.shapes
    write_lora(tmp_path / "lora", shapes)
    with Engine.load("./m", draft="none", adapter="./lora", precision="float32") as engine:
        before = odds(engine)
        engine.unload()
        monkeypatch.chdir("/")
        invoke(*convert, 8)
        write_lora(tmp_path / "lora", shapes, rank=8)
        assert before != odds(engine) == odds_of(tmp_path / "m", adapter=tmp_path / "lora")
        engine.unload()
        edit_json(tmp_path / "m/config.json", rope_theta=5.0)
        with pytest.raises(ModelError, match="has changed since it was loaded"):
            odds(engine)


@pytest.mark.parametrize("other", ["imatrix.gguf", "M.imatrix.gguf", "imatrix_unsloth.gguf", "mmproj-F16.gguf"])
def test_a_gguf_that_is_no_model_is_passed_over(other):
    for model in ("M-Q4_K_M.gguf", "M-imatrix-IQ4_XS.gguf", "M-Q4_K_M-imatrix.gguf"):
        assert pick(None, [model, other], "here") == [model]


def test_an_adapter_that_saved_the_embedding_and_the_head_is_applied_with_them(babbler, engine, tmp_path):
    shapes, base = engine._session.pair.target.shapes, mx.load(str(babbler.target / "model.safetensors"))

    def saved(name, change):
        tables = {
            f"base_model.model.{key}": change(base[key]) for key in ("model.embed_tokens.weight", "lm_head.weight")
        }
        return write_lora(tmp_path / name, shapes, more=tables)

    plain = odds_of(babbler.target, adapter=write_lora(tmp_path / "plain", shapes))
    assert odds_of(babbler.target, adapter=saved("same", lambda table: table)) == plain
    trained = odds_of(babbler.target, adapter=saved("trained", lambda table: table * 0.5))
    assert trained != pytest.approx(plain, abs=0.1)
    invoke("convert", babbler.target, tmp_path / "merged", "--adapter", tmp_path / "trained")
    assert odds_of(tmp_path / "merged") == pytest.approx(trained, abs=0.1)
    with pytest.raises(ModelError, match="of another size"):
        odds_of(babbler.target, adapter=saved("resized", lambda table: table[1:]))


def test_merging_an_adapter_keeps_the_sources_bits_and_reports_what_rounding_cost(tmp_path):
    config = narrow_values(num_hidden_layers=1, quantization={"group_size": 64, "bits": 8})
    source = write_model(tmp_path / "source", config)
    with Engine.load(source, draft="none") as engine:
        adapter = write_lora(tmp_path / "lora", engine._session.pair.target.shapes, rank=16)
    told = invoke("convert", source, tmp_path / "merged", "--adapter", adapter)
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["quantization"]["bits"] == 8
    assert float(told.partition("KL divergence ")[2][:6]) < 0.001
