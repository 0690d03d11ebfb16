"""The kernels for other instruction sets, and under the sanitizers. Each of these compiles them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minicpm_edge.kernels.cpu.build import FLAGS, SOURCES, core_source

HERE, ARM_COMPILER = Path(__file__).parent, "aarch64-linux-gnu-g++"
X86 = platform.machine() == "x86_64"
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Of the largest value. Within a packed layer, a last bit can tip the rounding of the next product's input.
TOLERANCES = {"tokens": 0, "packed-layer": 5e-3}


def exercise(folder, compiler, *flags, runner=()):
    (folder / "core.cpp").write_text(core_source())
    sources, program = [folder / "core.cpp", HERE / "exercise.cpp"], folder / "exercise"
    subprocess.run([compiler, *FLAGS, "-O2", *flags, f"-I{SOURCES}", *sources, "-o", program], check=True)
    instructions, *lines = subprocess.check_output([*runner, program], text=True).splitlines()
    return instructions, [(name, np.array(numbers, float)) for name, *numbers in map(str.split, lines)]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """The instructions that test_operations.py holds to MLX."""
    return exercise(tmp_path_factory.mktemp("native"), "c++", "-march=native")[1]


def assert_agrees(results, native):
    for (name, found), (_, expected) in zip(results, native, strict=True):
        assert np.abs(found - expected).max() <= TOLERANCES.get(name, 1e-5) * np.abs(expected).max(), name


@pytest.mark.long
@pytest.mark.skipif(not X86, reason="the emulated instructions are x86's")
@pytest.mark.parametrize(
    ("macros", "dot_product", "names"),
    [
        (["AVX2", "FMA", "F16C"], "AVXVNNI", ["AVX2", "AVX-VNNI"]),
        (["AVX512BW"], "AVX512VNNI", ["AVX-512", "AVX-512 VNNI"]),
    ],
    ids=["avx2", "avx512"],
)
def test_emulated_instructions_agree_and_dot_products_change_no_bit(tmp_path, native, macros, dot_product, names):
    flags = ["-march=x86-64", "-O1", "-Wno-psabi", f"-I{HERE / 'emulated'}", *(f"-D__{name}__" for name in macros)]
    plain_name, plain = exercise(tmp_path, "c++", *flags)
    vnni_name, vnni = exercise(tmp_path, "c++", *flags, f"-D__{dot_product}__")
    assert [plain_name, vnni_name] == names
    assert_agrees(vnni, native)
    for (name, found), (_, expected) in zip(vnni, plain, strict=True):
        assert np.array_equal(found, expected), name


@pytest.mark.slow
@pytest.mark.parametrize("flags", [SANITIZED, ["-fsanitize=thread"]], ids=["address", "thread"])
def test_they_run_clean_under_a_sanitizer(tmp_path, native, flags):
    # The thread sanitizer cannot start where addresses are randomized widely.
    assert_agrees(exercise(tmp_path, "c++", "-march=native", *flags, runner=["setarch", "-R"])[1], native)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64")), reason="see docs/cpu.md")
@pytest.mark.parametrize(("arch", "name"), [("armv8-a", "portable"), ("armv8.2-a+dotprod", "NEON dotprod")])
def test_arm_agrees_under_qemu(tmp_path, native, arch, name):
    instructions, results = exercise(tmp_path, ARM_COMPILER, f"-march={arch}", "-static", runner=["qemu-aarch64"])
    assert instructions == name
    assert_agrees(results, native)


def held_to_mlx(**environment):
    files = [HERE / "test_operations.py", HERE / "test_replies.py"]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", *files, "-k", "not fork"], env=os.environ | environment, check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("instructions", ["avx2", "portable"] if X86 else ["portable"])
def test_narrower_instructions_pass_the_same_tests(instructions):
    held_to_mlx(MINICPM_EDGE_KERNELS=instructions)


@pytest.mark.slow
def test_the_binding_passes_them_under_the_address_sanitizer():
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}.so"], text=True) for name in ("libasan", "libstdc++")
    ]
    held_to_mlx(
        CXX="c++ -fsanitize=address", LD_PRELOAD=" ".join(map(str.strip, runtimes)), ASAN_OPTIONS="detect_leaks=0"
    )
