import json
import os

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

from minicpm_edge import Engine, Error
from minicpm_edge.checkpoint.inspection import Packing
from minicpm_edge.conversion.calibration import layers
from minicpm_edge.conversion.calibration.gptq import Gptq
from minicpm_edge.conversion.calibration.samples import read_passages, sampled
from minicpm_edge.kernels.matrix import Matrix
from tests.conversion.test_converters import record
from tests.pairs import random_pair
from tests.terminal import invoke


def output_error(matrix, weight, inputs):
    return np.square(inputs @ (np.array(matrix.astype(mx.float32).dense()) - weight).T).mean()


@pytest.mark.parametrize(("bits", "dtype"), [(4, mx.bfloat16), (3, mx.float16), (2, mx.bfloat16), (6, mx.bfloat16)])
@pytest.mark.parametrize(("kind", "most"), [("correlated", 0.3), ("uneven", 0.75)])
def test_outputs_are_nearer_than_with_plain_rounding_on_inputs_that_it_never_saw(bits, dtype, kind, most):
    """Only passing the error on helps with the first kind, and only the weighted search with the second."""
    random = np.random.default_rng(0)
    mixing = random.normal(size=(24, 128)) if kind == "correlated" else np.diag(random.lognormal(0, 1.5, 128))
    seen, unseen = (random.normal(size=(2, 2000, len(mixing))) @ mixing).astype(np.float32)
    weight = random.normal(size=(48, 128)).astype(np.float32)
    plain = Matrix(mx.array(weight).astype(dtype)).packed(bits)
    calibrated = Gptq(seen.T @ seen, 0.01)(weight, Packing(64, bits), dtype)
    assert [(a.shape, a.dtype) for a in calibrated.arrays] == [(a.shape, a.dtype) for a in plain.arrays]
    assert output_error(calibrated, weight, unseen) < most * output_error(plain, weight, unseen)


def test_dead_inputs_and_equal_weights():
    weight = np.repeat(np.float32([[0], [0.5], [-2]]), 64, axis=1)
    rounded = Gptq(np.zeros((64, 64), np.float32), 0.01)(weight, Packing(32, 4), mx.float16)
    assert np.array_equal(np.array(rounded.dense()), weight)


@pytest.mark.parametrize("tied", [False, True])
def test_each_matrix_is_fitted_to_what_reaches_it_in_mlx_lm(tmp_path, monkeypatch, tied):
    source, hessians, samples = random_pair(tmp_path, tie_word_embeddings=tied).target, [], [[5, 30, 31, 90], [40, 41]]
    monkeypatch.setattr(layers, "Gptq", lambda hessian, damping: hessians.append(hessian) or Gptq(hessian, damping))
    monkeypatch.setattr("minicpm_edge.conversion.calibration.samples.written_by", lambda *_: samples)
    invoke("convert", source, tmp_path / "out", "--no-report")
    model = load_model(tmp_path / "out")[0]
    model.model.embed_tokens = load_model(source)[0].model.embed_tokens
    model.set_dtype(mx.float32)
    hidden = np.concatenate([model.model(mx.array([ids]))[0] for ids in samples])
    assert hessians[-1] == pytest.approx(hidden.T @ hidden, abs=1e-3)


@pytest.mark.parametrize("either_kernels", ["native", pytest.param("mlx", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.long
def test_4_bits_calibrate_by_default_into_the_same_files(babbler, tmp_path, either_kernels):
    plain, fitted = tmp_path / "plain", tmp_path / "fitted"
    assert "Calibrated" not in invoke("convert", babbler.target, plain, "--no-calibrate")
    assert "Calibrated on" in invoke("convert", babbler.target, fitted)
    assert sorted(os.listdir(plain)) == sorted(os.listdir(fitted))
    assert (plain / "config.json").read_text() == (fitted / "config.json").read_text()
    before, after = (record(out)["report"] for out in (plain, fitted))
    assert before["bytes_after"] == after["bytes_after"]
    assert after["texts"]["English"]["kl_divergence"] < 0.9 * before["texts"]["English"]["kl_divergence"]
    with Engine.load(fitted, draft=babbler.draft) as engine:
        assert len(engine.generate("Go", max_tokens=9).tokens) == 9


@pytest.mark.long
def test_the_users_own_text(babbler, tmp_path):
    weights = []
    for number, (word, encoding) in enumerate([("café ", "utf-8"), ("café ", "utf-16"), ("12345", "utf-8")]):
        (tmp_path / "mine.txt").write_text(f"{word}\n" * 800, encoding=encoding)
        out = tmp_path / str(number)
        invoke("convert", babbler.target, out, "--bits", 3, "--calibration", tmp_path / "mine.txt", "--no-report")
        weights.append((out / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2]
    assert record(out)["report"]["calibration"] == {"file": "mine.txt", "tokens": pytest.approx(4800, abs=10)}


def test_chats_get_the_template_and_a_long_file_is_sampled_all_through(engine, tmp_path):
    prompter, path = engine._session.prompter, tmp_path / "train.jsonl"
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    path.write_text("\n".join(map(json.dumps, [{"messages": chat}, {"prompt": "Why?", "completion": "So."}])))
    first, second = map(engine.detokenize, sampled(read_passages(path), prompter.tokenizer, prompter.template))
    assert first == second
    assert "So.<|im_end|>" in first
    path.write_text("\n".join(json.dumps({"text": str(number // 100) * 500}) for number in range(1000)))
    samples = sampled(read_passages(path), prompter.tokenizer, prompter.template)
    assert ({engine.detokenize(ids[-1:]) for ids in samples}, len(samples)) == (set("0123456789"), 33)


@pytest.mark.parametrize(
    ("text", "flags", "complaint"),
    [
        (" \n", [], "holds no text"),
        ('{"text": "a"}\n{"txt": "b"}', [], "Line 2 of"),
        ("Words.", ["--no-calibrate"], "Leave out one"),
        ("Words.", ["--bits", 16], "nothing to calibrate"),
    ],
)
def test_refusals_leave_nothing(babbler, tmp_path, text, flags, complaint):
    (tmp_path / "mine.txt").write_text(text)
    with pytest.raises(Error, match=complaint):
        invoke("convert", babbler.target, tmp_path / "out", "--calibration", tmp_path / "mine.txt", *flags)
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.slow
def test_the_demo_loses_far_less(demo, tmp_path):
    losses = []
    for flag in ("--no-calibrate", "--calibrate"):
        invoke("convert", "demo", tmp_path / flag, flag)
        losses.append(sum(text["kl_divergence"] for text in record(tmp_path / flag)["report"]["texts"].values()))
    assert losses[1] <= 0.4 * losses[0]
