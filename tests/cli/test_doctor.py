import json
import shutil

import mlx.core as mx
import pytest

from minicpm_edge.benchmark.machine import describe_machine
from minicpm_edge.checkpoint.catalog import DEMO_DRAFT
from minicpm_edge.decoding import verifier
from minicpm_edge.doctor import checks
from minicpm_edge.doctor.findings import Finding, check_machine
from tests.pairs import inside, words
from tests.terminal import run


def scramble_draft(source, folder):
    """A draft that loads, and is never right: the rows of its Markov head and its last norm are mixed up."""
    folder.mkdir(exist_ok=True)
    shutil.copyfile(source / "config.json", folder / "config.json")
    arrays = mx.load(str(source / "model.safetensors"))
    for name, array in arrays.items():
        if name.startswith("markov_head.markov_w2"):
            arrays[name] = array[mx.random.permutation(array.shape[0], key=mx.random.key(0))]
    arrays["norm.weight"] = -arrays["norm.weight"]
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    return folder


def failures(report):
    return {check["name"]: check["advice"] for check in report["checks"] if check["status"] == "fail"}


@pytest.mark.long
def test_a_sound_pair_passes_with_no_personal_path_in_the_report(scripted, tmp_path, either_kernels):
    printed = run("doctor", "--json", "--precision", "native", *scripted(words(20)).flags).stdout
    names = {check["name"] for check in json.loads(printed)["checks"]}
    assert {
        "Chip",
        "Memory",
        "System",
        "Python",
        "MLX",
        "Cached",
        "Logits",
        "Text, greedy",
        "Loop, sampled",
        "Draft, code",
    } <= names
    assert tmp_path.name not in printed
    broken = run("doctor", "--json", "--model", tmp_path / "my models" / "absent", code=1).stdout
    assert "absent does not exist" in failures(json.loads(broken))["Model"]
    assert tmp_path.name not in broken
    assert "my models" not in broken


def test_a_scrambled_draft_fails_with_advice(scripted, tmp_path):
    pair = scripted(words(20))
    printed = run(
        "doctor", "--model", pair.target, "--draft", scramble_draft(pair.draft, tmp_path / "bad"), code=1
    ).stdout
    assert [line.split()[1:3] for line in printed.splitlines() if line.startswith("FAIL")] == [
        ["Draft,", "math"],
        ["Draft,", "code"],
    ]
    assert "weights are damaged" in printed


@pytest.mark.slow
def test_the_demo_passes_and_fails_once_its_draft_is_scrambled(demo, tmp_path):
    run("doctor", "--model", "demo")
    scrambled = scramble_draft(type(tmp_path)(DEMO_DRAFT), tmp_path / "bad")
    report = json.loads(run("doctor", "--json", "--model", "demo", "--draft", scrambled, code=1).stdout)
    assert list(failures(report)) == ["Draft, math", "Draft, code"]


def test_wrong_arithmetic_fails_the_check_against_mlx_lm(engine):
    def use_the_wrong_theta(runtime):
        runtime.models.target.layers = [
            layer._replace(before=layer.before._replace(rope_theta=1e4)) for layer in runtime.models.target.layers
        ]

    assert next(checks.check_pair(engine._session)).status == "pass"
    inside(engine, use_the_wrong_theta)
    assert next(checks.check_pair(engine._session)).status == "fail"


@pytest.mark.parametrize("fault", ["a token", "a round"])
def test_a_loop_that_strays_from_the_reference_fails(scripted, monkeypatch, fault):
    accept = verifier._accept

    def faulty(sequence, drafted, *rest):
        tokens = accept(sequence, drafted, *rest)
        if len(tokens) < 3:
            return tokens
        return tokens[:2] if fault == "a round" else [tokens[0], tokens[2]]

    monkeypatch.setattr(checks, "_against_mlx_lm", lambda *given: Finding("Logits", "pass", ""))
    monkeypatch.setattr(verifier, "_accept", faulty)
    with scripted(words(20)).load() as engine:
        failed = {finding.name for finding in checks.check_pair(engine._session) if finding.status == "fail"}
    assert {"Loop, greedy", "Loop, sampled"} <= failed


@pytest.mark.parametrize(
    ("changes", "failing"),
    [
        ({}, []),
        ({"rosetta": True, "architecture": "x86_64"}, ["Python"]),
        ({"architecture": "x86_64"}, ["Chip"]),
        ({"os": "macOS 13.6"}, ["System"]),
    ],
)
def test_macs_that_cannot_run_it(changes, failing):
    mac = describe_machine() | {"os": "macOS 15.1", "architecture": "arm64", "rosetta": False} | changes
    assert [finding.name for finding in check_machine(mac) if finding.status == "fail"] == failing
