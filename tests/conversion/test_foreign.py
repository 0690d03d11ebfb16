"""GGUF, AWQ, GPTQ and adapters, against the `gguf` package, mlx-lm and llama.cpp."""

import json
import shlex
import shutil
import subprocess

import gguf
import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from gguf import GGMLQuantizationType as Type
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from bench.gguf_files import write_gguf
from bench.synthetic import narrow_values, write_model
from minicpm_edge import Engine, ModelError
from minicpm_edge.api.engine import open_session
from minicpm_edge.benchmark.probes import all_logits
from minicpm_edge.benchmark.workloads import built_in
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.checkpoint.weights import Weights
from minicpm_edge.cli.main import commands
from minicpm_edge.conversion import writing
from minicpm_edge.doctor.checks import check_pair
from tests.conversion.foreign import write_packed
from tests.pairs import DATA, ROOT, edit_json, inside, random_pair

IDS, DOWN = list(range(20, 40)), "model.layers.0.mlp.down_proj"
SAMPLED = {"max_tokens": 30, "temperature": 1, "seed": 1, "schedule": "fixed"}


def convert(*arguments):
    return CliRunner().invoke(commands, ["convert", *map(str, arguments)], catch_exceptions=False).output


def matrix(folder, module):
    return Weights(fetch_pair(folder, "none", None, HubSettings(), print).target).matrix(module)


def logits(model, precision="float32", **options):
    with Engine.load(model, draft="none", precision=precision, **options) as engine:
        return inside(engine, lambda scheduler: np.array(all_logits(scheduler.models.target, IDS)))


def test_a_gguf_in_parts_or_in_ollama_gives_the_sources_tokens_and_acceptance(babbler, engine, tmp_path, monkeypatch):
    expected = engine.generate("你好 12", **SAMPLED)
    write_gguf(babbler.target, tmp_path / "m.gguf", split_max_tensors=20)
    manifest = tmp_path / "manifests" / "registry.ollama.ai" / "library" / "mini" / "latest"
    for folder in (manifest.parent, tmp_path / "blobs"):
        folder.mkdir(parents=True)
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}]})
    )
    blob = write_gguf(babbler.target, tmp_path / "blobs" / "sha256-ab")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr(writing, "SHARD_BYTES", 100_000)
    monkeypatch.chdir(tmp_path)
    for source in (tmp_path / "m-00002-of-00002.gguf", "ollama:mini", blob):
        with pytest.raises(ModelError, match="minicpm-edge convert") as refusal:
            Engine.load(source)
        convert(*shlex.split(str(refusal.value).splitlines()[-1])[2:], "--force")
        with Engine.load("./minicpm5-converted", draft=babbler.draft) as converted:
            reply = converted.generate("你好 12", **SAMPLED)
        assert (reply.tokens, reply.stats.accepted_tokens) == (expected.tokens, expected.stats.accepted_tokens)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("wide"), narrow_values(intermediate_size=256, num_hidden_layers=1))
    shutil.copy(DATA / "template.jinja", folder / "chat_template.jinja")
    return folder


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "Q2_K", "IQ4_NL"])
def test_codes_are_kept_where_mlx_can_hold_them_and_reported_where_not(wide, tmp_path, name, either_kernels):
    kind, kept = Type[name], name not in ("Q6_K", "Q2_K", "IQ4_NL")
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (64 * 256 // weights, size), np.uint8)
    blocks[:, [-1, -3] if name in ("Q6_K", "Q2_K") else [1, 3]] = 0x1C  # Its float16 scales are small, and finite.
    data = blocks.reshape(64, -1)
    write_gguf(
        wide,
        tmp_path / "m.gguf",
        lambda n, array: (data, kind) if n.startswith(DOWN) else (array.astype(np.float16), None),
    )
    assert ("Quantized again: 1 down_proj" in convert(tmp_path / "m.gguf", tmp_path / "out")) != kept
    ours, theirs = matrix(tmp_path / "out", DOWN), gguf.dequantize(data, kind)
    assert (
        np.abs(np.array(ours.astype(mx.float32).dense()) - theirs).max()
        < (0.002 if kept else 0.05) * np.abs(theirs).max()
    )
    assert ours.dtype == mx.float16
    assert sum(a.nbytes for a in ours.arrays) < (1.12 if kept else 2.2 if name == "Q2_K" else 1.8) * data.nbytes
    exact, native = (logits(tmp_path / "out", precision=precision) for precision in ("float32", "native"))
    assert np.abs(exact - native).mean() < 0.03 * np.abs(exact).mean()


def test_a_gguf_that_cannot_be_used_is_refused_by_name_and_leaves_nothing(wide, tmp_path):
    whole = write_gguf(wide, tmp_path / "whole.gguf").read_bytes()
    write_gguf(wide, tmp_path / "qwen.gguf", architecture="qwen2")
    write_gguf(wide, tmp_path / "int.gguf", lambda name, array: (array.astype(np.int32), None))
    for name, length in (("head", 300), ("tail", -99)):
        (tmp_path / f"{name}.gguf").write_bytes(whole[:length])
    for name, complaint in (("qwen", "qwen2"), ("int", "I32"), ("head", "cut short"), ("tail", "cut short")):
        with pytest.raises(ModelError, match=complaint):
            convert(tmp_path / f"{name}.gguf", tmp_path / "out")
    with pytest.raises(ModelError, match="Name one of them"):
        convert(tmp_path, tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("kind", ["awq", "gptq", "compressed-tensors"])
def test_awq_and_gptq_keep_their_codes(wide, tmp_path, kind, mlx_kernels):
    dense = write_packed(wide, tmp_path / "in", kind)
    with pytest.raises(ModelError, match="minicpm-edge convert"):
        Engine.load(tmp_path / "in")
    assert "again" not in convert(tmp_path / "in", tmp_path / "out")
    for module, expected in dense.items():
        assert np.allclose(matrix(tmp_path / "out", module).astype(mx.float32).dense(), expected, atol=2e-4)
    if kind == "awq":
        assert np.allclose(
            logits(tmp_path / "out", precision="native"), load_model(tmp_path / "in")[0](mx.array([IDS]))[0], atol=0.03
        )
    if kind == "gptq":
        write_packed(wide, tmp_path / "shuffled", kind, shuffled=True)
        with pytest.raises(ModelError, match="act-order"):
            convert(tmp_path / "shuffled", tmp_path / "other")


def trained(base, folder):
    """mlx-lm's model with random LoRA weights, which are saved in its layout and in PEFT's."""
    model, settings = (
        load_model(base)[0],
        {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": ["self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj"]},
    )
    linear_to_lora_layers(model, 2, settings)
    shapes = {name: array.shape for name, array in tree_flatten(model.parameters()) if "lora_" in name}
    arrays = {
        name: mx.random.normal(shape, scale=0.1, key=mx.random.key(n)) for n, (name, shape) in enumerate(shapes.items())
    }
    model.load_weights(list(arrays.items()), strict=False)
    theirs = {
        f"base_model.model.{name[:-1]}{name[-1].upper()}.weight": mx.contiguous(a.T) for name, a in arrays.items()
    }
    for layout, file, tensors, config in (
        ("mlx", "adapters", arrays, {"fine_tune_type": "lora", "lora_parameters": settings}),
        (
            "peft",
            "adapter_model",
            theirs,
            {"peft_type": "LORA", "r": 4, "lora_alpha": 1, "use_rslora": True, "alpha_pattern": {".*_proj": 6}},
        ),
    ):
        (folder / layout).mkdir()
        mx.save_safetensors(str(folder / layout / f"{file}.safetensors"), tensors)
        (folder / layout / "adapter_config.json").write_text(json.dumps(config))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([IDS]))[0])


def test_an_adapter_over_a_quantized_base_matches_mlx_lm_and_merges(tmp_path, either_kernels):
    pair = random_pair(tmp_path, quantization={"group_size": 64, "bits": 4})
    expected = trained(pair.target, tmp_path)

    def error(found):
        return np.abs(found - expected).mean()

    without = error(logits(pair.target))
    assert [error(logits(pair.target, adapter=tmp_path / layout)) < without / 1000 for layout in ("mlx", "peft")] == [
        True
    ] * 2
    assert error(logits(pair.target, adapter=tmp_path / "peft", precision="native")) < without / 4
    convert(pair.target, tmp_path / "merged", "--adapter", tmp_path / "mlx", "--bits", 16)
    assert error(logits(tmp_path / "merged")) < without / 4
    cached = []
    for adapter in (None, tmp_path / "mlx", tmp_path / "mlx"):
        with pair.load(adapter=adapter, prompt_cache=tmp_path / "cache") as engine:
            stats = engine.generate(IDS * 13, max_tokens=3, schedule="fixed").stats
        cached.append((stats.cached_tokens, stats.drafted_tokens > 0))
    assert cached == [(0, True), (0, True), (259, True)]


def test_doctor_compares_an_adapted_model_with_an_adapted_mlx_lm(tmp_path):
    pair = random_pair(tmp_path, quantization={"group_size": 64, "bits": 4})
    trained(pair.target, tmp_path)
    with open_session(
        {"model": pair.target, "draft": "none", "adapter": tmp_path / "peft", "precision": "float32"}
    ) as session:
        assert "divergence from mlx-lm 0.00000" in next(check_pair(session)).detail


def test_an_adapter_that_cannot_be_applied_is_refused_by_name(babbler, wide, tmp_path):
    trained(babbler.target, tmp_path)
    with pytest.raises(ModelError, match="another model"):
        Engine.load(wide, adapter=tmp_path / "mlx")
    for key, value in (("init_lora_weights", "pissa_niter_4"), ("use_dora", True), ("peft_type", "IA3")):
        edit_json(tmp_path / "peft" / "adapter_config.json", **{key: value})
        with pytest.raises(ModelError, match=key):
            babbler.load(adapter=tmp_path / "peft")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not installed; see docs/development.md")
def test_the_demo_through_llama_cpp(demo, tmp_path):
    f16 = write_gguf(demo._session.pair.target.folder, tmp_path / "F16.gguf")
    asking = ["llama-completion", "-m", f16, "-p", "The capital of France is", "-n", "4", "--temp", "0", "-no-cnv"]
    assert "Paris" in subprocess.run(asking, capture_output=True, text=True, input="").stdout
    convert(f16, tmp_path / "F16")
    options = {"max_tokens": 32, "schedule": "fixed"}
    with Engine.load(tmp_path / "F16") as engine:
        texts = [path.read_text() for path in (ROOT / "minicpm_edge" / "conversion" / "texts").iterdir()]
        for text in [*texts, "12345 678.90, 1e10 x²"]:
            assert engine.tokenize(text) == demo.tokenize(text)
        ours, source = (e.generate(built_in()[1].messages, **options) for e in (engine, demo))
    assert (ours.tokens, ours.stats.accepted_tokens) == (source.tokens, source.stats.accepted_tokens)
    for kind in ("Q8_0", "Q4_K_M"):
        subprocess.run(
            ["llama-quantize", f16, file := tmp_path / f"{kind}.gguf", kind], check=True, capture_output=True
        )
        print(kind, convert(file, tmp_path / kind))
        assert (tmp_path / kind / "model.safetensors").stat().st_size < 1.25 * file.stat().st_size
        for tensor in gguf.GGUFReader(file).tensors:
            if "ffn_down" in tensor.name:
                ours = matrix(tmp_path / kind, f"model.layers.{tensor.name.split('.')[1]}.mlp.down_proj").astype(
                    mx.float32
                )
                theirs = gguf.dequantize(tensor.data, tensor.tensor_type)
                assert (
                    np.abs(ours.dense() - theirs).max()
                    < (0.01 if tensor.tensor_type == Type.Q6_K else 0.002) * np.abs(theirs).max()
                )
        with Engine.load(tmp_path / kind) as engine:
            assert "Paris" in engine.generate("What is the capital of France?", max_tokens=12).text
