import json
import os
import shutil
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from mlx_lm.utils import load_model

from bench.synthetic import target_values, write_hollow_model, write_model
from convert import draft, target
from minicpm_edge import Engine, Error
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.kernels.matrix import arrays_in
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from tests.pairs import DATA, SHARED, edit_json, needs_shared
from tests.terminal import run


def convert(module, *arguments):
    return CliRunner().invoke(module.main, list(map(str, arguments)), catch_exceptions=False).output


def record(folder):
    return json.loads((folder / "conversion.json").read_text())


@pytest.mark.long
def test_a_target_at_each_width_runs_here_and_in_mlx_lm(babbler, tmp_path, either_kernels):
    source = babbler.copy(tmp_path).target
    edit_json(source / "config.json", rope_theta=None, rope_parameters={"rope_theta": 5e6}, auto_map={"a": "b.C"})
    for name in ("LICENSE", "b.py", "._model.safetensors", "model-stray.safetensors"):
        (source / name).write_text("text")
    divergences = []
    for bits in (2, 3, 4, 5, 6, 8, 16):
        out = tmp_path / f"out{bits}"
        assert "top-1 agreement" in convert(target, source, out, "--bits", bits, "--no-calibrate")
        assert {"LICENSE", "chat_template.jinja", "tokenizer.json"} <= set(os.listdir(out))
        assert not {"b.py", "._model.safetensors", "model-stray.safetensors"} & set(os.listdir(out))
        assert load_model(out)[0].args.rope_theta == 5e6
        with Engine.load(out, draft=babbler.draft, precision="native") as engine:
            assert len(engine.generate("Go", max_tokens=9).tokens) == 9
        assert (record(out)["format_version"], record(out)["source"], record(out)["settings"]["bits"]) == (
            1,
            "target",
            bits,
        )
        divergences.append(record(out)["report"]["texts"]["Chinese"]["kl_divergence"])
    # At 2 and 3 bits, nothing is left of a random model.
    assert divergences[2:] == sorted(set(divergences[2:]), reverse=True)
    assert divergences[-1] == 0


def test_the_reports_figures_are_those_that_mlx_lm_gives(babbler, tmp_path, engine):
    convert(target, babbler.target, tmp_path / "out", "--no-calibrate")
    text = (DATA.parent.parent / "minicpm_edge" / "conversion" / "texts" / "code.txt").read_text()
    ids = mx.array([engine._session.prompter.tokenizer.encode(text)[:384]])
    logs = []
    for folder in (babbler.target, tmp_path / "out"):
        model = load_model(folder)[0]
        model.set_dtype(mx.float32)
        logs.append(np.array(model(ids)[0] - mx.logsumexp(model(ids)[0], axis=-1, keepdims=True)))
    found = record(tmp_path / "out")["report"]["texts"]["Code"]
    assert found["kl_divergence"] == pytest.approx((np.exp(logs[0]) * (logs[0] - logs[1])).sum(-1).mean(), rel=0.01)
    assert found["top1_agreement"] == pytest.approx((logs[0].argmax(-1) == logs[1].argmax(-1)).mean(), abs=0.006)


def test_group_size_head_bits_and_quantized_sources(babbler, tmp_path):
    first, copy, wider = (tmp_path / name for name in "abc")
    convert(target, babbler.target, first, "--group-size", 32, "--head-bits", 8, "--no-report", "--no-calibrate")
    packing = fetch_pair(first, "none", None, HubSettings(), print).target.packing
    assert packing["lm_head"] == packing["model.embed_tokens"] == (32, 8)
    assert packing["model.layers.0.mlp.up_proj"] == (32, 4)
    assert "checked and copied" in convert(target, first, copy, "--no-report")
    assert (copy / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()
    assert "bf16 source gives a better result" in convert(target, first, wider, "--bits", 8, "--no-report")
    assert set(fetch_pair(wider, "none", None, HubSettings(), print).target.packing.values()) == {(64, 8)}
    with pytest.raises(Error, match="group size of 128 does not divide"):
        convert(target, babbler.target, tmp_path / "d", "--group-size", 128)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_converted_draft_equals_one_quantized_while_loading(tmp_path, bits):
    source = shutil.copytree(DATA / "tiny" / "draft", tmp_path / "deepspec")
    arrays = mx.load(str(DATA / "tiny" / "draft" / "model.safetensors"))
    copies = dict.fromkeys(["embed_tokens.weight", "lm_head.weight"], mx.ones((128, 64)))
    mx.save_safetensors(str(source / "model.safetensors"), arrays | copies)
    convert(draft, source, tmp_path / "out", "--bits", bits)
    assert not set(copies) & set(mx.load(str(tmp_path / "out" / "model.safetensors")))
    converted, direct = (
        arrays_in(
            list(
                fetch_pair(DATA / "tiny" / "target", folder, None, HubSettings(), print)
                .build(MlxKernels(), asked)[1]
                .parts()
                .values()
            )
        )
        for folder, asked in ((tmp_path / "out", 4 if bits < 16 else 16), (source, bits))
    )
    assert all(a.dtype == b.dtype and mx.array_equal(a, b) for a, b in zip(converted, direct, strict=True))


def test_a_drafts_report(scripted, tmp_path):
    pair = scripted(list("abcdefgh"))
    assert "Tokens a round: 8.00 -> 8.00" in convert(draft, pair.draft, tmp_path / "out", "--target", pair.target)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs another BLAS")
def test_a_converter_loads_the_blas_ahead_of_mlx():
    run("-c", "import convert.target, mlx.core, minicpm_edge.blas as b; assert b.preload()", command=[sys.executable])


def test_nothing_is_replaced_unasked_and_the_source_never(babbler, tmp_path):
    source, out = babbler.copy(tmp_path / "models").draft, tmp_path / "out"
    (tmp_path / "link").symlink_to(source)
    convert(draft, source, out)
    assert "--force" in run(source, out, command=[sys.executable, "-m", "convert.draft"], code=1).stderr
    for taken in (source, source.parent, tmp_path / "link"):
        with pytest.raises(Error, match="never replaced"):
            convert(draft, source, taken, "--force")
    convert(draft, source, out, "--force")
    assert sorted(os.listdir(out)) == ["config.json", "conversion.json", "model.safetensors"]


def test_disk_space_is_checked_first(tmp_path):
    if shutil.disk_usage(tmp_path).free > 4e12:
        pytest.skip("this disk is too large to fill")
    source = write_hollow_model(tmp_path / "huge", target_values(intermediate_size=2**23))
    with pytest.raises(Error, match="Free some space"):
        convert(target, source, tmp_path / "out", "--bits", 16)
    assert not list(tmp_path.glob("*out*"))


KILLED = """
import os, sys
from convert.draft import main
left = int(sys.argv.pop(1))
def kill(event, arguments):
    global left
    if event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and ".partial" in str(arguments):
        left -= 1
        if left < 0:
            os._exit(9)
sys.addaudithook(kill)
main()
"""


@pytest.mark.slow
def test_a_kill_at_any_file_operation_leaves_no_partial_model_and_the_next_run_succeeds(babbler, tmp_path):
    home = tmp_path / "home"
    convert(draft, babbler.draft, home / "out")
    for operation in range(100):
        command = [sys.executable, "-c", KILLED, str(operation), babbler.draft, home / "out", "--force"]
        code = subprocess.run(command, capture_output=True).returncode
        for config in home.rglob("config.json"):
            assert record(config.parent)["report"]
            fetch_pair(babbler.target, config.parent, None, HubSettings(), print)
        convert(draft, babbler.draft, home / "out", "--force")
        assert os.listdir(home) == ["out"]
        if code != 9:
            break
    assert code == 0
    assert operation > 8


@needs_shared
@pytest.mark.slow
def test_the_real_shapes_convert_to_the_published_sizes_and_load(tmp_path):
    for name, module, size, converted in (("bf16", target, 5.03e9, 1.42e9), ("draft", draft, 647_558_522, 182e6)):
        source = write_model(tmp_path / name, json.loads((SHARED / "minicpm5" / name / "config.json").read_text()))
        run(
            source,
            tmp_path / f"{name}-4",
            "--no-report",
            "--no-calibrate",
            command=[sys.executable, "-m", module.__name__],
        )
        report = record(tmp_path / f"{name}-4")["report"]
        assert (report["bytes_before"], report["bytes_after"]) == pytest.approx((size, converted), rel=0.01)
    with Engine.load(tmp_path / "bf16-4", draft=tmp_path / "draft-4", precision="native") as engine:
        assert engine.generate([20], max_tokens=1).tokens
