"""The first use, in processes of their own. To be quick, most get a compiler that hands over a finished library."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from minicpm_edge import InputError
from minicpm_edge.kernels import choice
from minicpm_edge.kernels.cpu.build import architecture_flag

PROGRAM = """
import json, sys, minicpm_edge as m
steps = []
with m.Engine.load(sys.argv[1], draft=sys.argv[2], progress=steps.append) as e:
    notices = "".join(step.text for step in steps if step.stage == "notice")
    print(json.dumps([e.info.precision, notices, len(e.generate("Go", max_tokens=9, temperature=1).tokens)]))
"""
COMPILING = "Compiling the kernels"


@pytest.fixture
def start(babbler, tmp_path):
    def start(**changes):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | {k: str(v) for k, v in changes.items()}
        command = [sys.executable, "-c", PROGRAM, babbler.target, babbler.draft]
        precision, notices, tokens = json.loads(subprocess.check_output(command, env=environment))
        assert tokens == 9
        return precision, notices

    return start


def compiler(folder, script):
    (path := folder / "compiler").write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def quick(cpu, tmp_path):
    linking = f"sleep 1; echo >> {tmp_path}/builds; cp {cpu._native.__file__} built.so"
    return compiler(tmp_path, f'case "$*" in *-shared*) {linking};; esac')


def test_two_first_runs_build_once_and_a_damaged_library_is_built_again(start, quick, tmp_path):
    with ThreadPoolExecutor() as both:
        outcomes = list(both.map(lambda _: start(CXX=quick), range(2)))
    assert {precision for precision, _ in outcomes} == {"native"}
    assert any(COMPILING in notices for _, notices in outcomes)
    assert start(CXX=quick) == ("native", "")
    assert len((tmp_path / "builds").read_text()) == 1
    (library,) = tmp_path.glob("cache/**/*.so")
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])
    assert start(CXX=quick)[0] == "native"
    assert library.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_time(start, quick):
    precision, notices = start(CXX=quick, XDG_CACHE_HOME=os.devnull)
    assert precision == "native"
    assert COMPILING in notices


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (None, ["no C++ compiler", "apt install g++"]),
        ("echo 'primitives.h:9: error: no such member'; exit 1", ["no such member", "g++ 11", "mlx[cpu]=="]),
        ("echo nonsense > built.so", ["do not load", "mlx[cpu]=="]),
    ],
)
def test_a_build_that_fails_falls_back_to_float32_and_names_the_cure(start, tmp_path, script, named):
    # MLX's own compiling must do without one too, and has nothing in its cache.
    without = {"PATH": tmp_path, "TMPDIR": tmp_path, "CXX": ""}
    precision, notices = start(**{"CXX": compiler(tmp_path, script)} if script else without)
    assert precision == "float32"
    assert [words for words in named if words not in notices] == []


def test_a_nanobind_that_differs_from_mlxs_is_found_at_load(monkeypatch, cpu):
    # Its sign is that an array is refused as an argument.
    monkeypatch.setattr(cpu._native, "packed_matrix", lambda *arguments: cpu._native.dense_matrix(None))
    kernels = choice.choose_kernels(None, False, print, lambda job: job())
    assert kernels.as_float32
    assert "nanobind==" in kernels.fallback


@pytest.mark.parametrize("has_gpu", [True, False])
def test_a_mac_never_compiles(monkeypatch, has_gpu):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(choice, "on_gpu", lambda: has_gpu)
    monkeypatch.setattr(choice, "cpu_kernels", lambda *arguments: pytest.fail("It went to compile."))
    kernels = choice.choose_kernels(None, False, print, lambda job: job())
    assert type(kernels).__name__ == "MlxKernels"
    assert kernels.as_float32 != has_gpu
    assert not kernels.fallback


def test_an_unknown_choice_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("MINICPM_EDGE_KERNELS", "fast")
    with pytest.raises(InputError, match="mlx, native"):
        choice.choose_kernels(None, False, print, lambda job: job())


@pytest.mark.slow
def test_the_real_compiler_on_an_empty_cache(start):
    precision, notices = start()
    assert precision == "native"
    assert COMPILING in notices
    assert start() == ("native", "")


@pytest.mark.parametrize(
    ("instructions", "features", "flag"),
    [
        ("native", "fp asimd asimdhp asimddp sha512", "-march=armv8.2-a+dotprod"),
        ("native", "fp asimd evtstrm crc32 cpuid", "-march=armv8-a"),
        ("portable", "fp asimd asimddp", "-march=armv8-a"),
    ],
)
def test_arms_dot_products_are_found_from_the_cpus_flags(tmp_path, instructions, features, flag):
    (cpuinfo := tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {features}\nCPU part\t: 0x000\n")
    assert architecture_flag(instructions, "aarch64", cpuinfo) == flag
