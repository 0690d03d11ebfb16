"""Chooses the kernels that a model runs on."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import mlx.core as mx

from minicpm_edge.errors import InputError
from minicpm_edge.kernels.cpu.build import INSTRUCTIONS, MATCH_VERSIONS, BuildError, load_extension
from minicpm_edge.kernels.cpu.cores import thread_count
from minicpm_edge.kernels.cpu.kernels import CpuKernels
from minicpm_edge.kernels.interface import Kernels
from minicpm_edge.kernels.matrix import Matrix
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels, on_gpu

Notify = Callable[[str], object]
# Runs a job on the thread that may use MLX.
Call = Callable[[Callable[[], Any]], Any]

# A process can load only one build, since nanobind registers its classes by name.
_loaded: dict[str, ModuleType] = {}


def _check(kernels: CpuKernels) -> None:
    """Runs one small product. If nanobind differs from MLX's, that shows only when an array is passed."""
    x = mx.arange(64, dtype=mx.float32)[None] - 20
    matrix = Matrix(mx.concatenate([x, -x])).packed(8)
    try:
        right = mx.allclose(kernels.linear(matrix)(x), matrix(x), rtol=0.02).item()
    except TypeError:
        raise BuildError(f"this MLX was built with another version of nanobind. {MATCH_VERSIONS}") from None
    if not right:
        raise BuildError("they gave a wrong answer. Please report it, with the output of `minicpm-edge doctor`.")


def cpu_kernels(instructions: str, notify: Notify, call: Call) -> CpuKernels:
    threads = thread_count()
    native = _loaded.get("native") or _loaded.setdefault("native", load_extension(instructions, notify))
    native.set_threads(threads)
    kernels = CpuKernels(native, threads)
    call(lambda: _check(kernels))
    return kernels


def choose_kernels(precision: str | None, deterministic: bool, notify: Notify, call: Call) -> Kernels:
    forced = os.environ.get("MINICPM_EDGE_KERNELS") or "native"
    if forced != "mlx" and forced not in INSTRUCTIONS:
        raise InputError(f"MINICPM_EDGE_KERNELS is {forced!r}. Set it to mlx, {', '.join(INSTRUCTIONS)}, or unset it.")
    if precision == "float32" or forced == "mlx" or call(on_gpu):
        return MlxKernels(precision == "float32", deterministic)
    if sys.platform != "linux":
        # A Mac with no GPU, as in a virtual machine. MLX's packed operations are scalar there.
        return MlxKernels(precision is None, deterministic)
    try:
        return cpu_kernels(forced, notify, call)
    except BuildError as error:
        why = f"This runs in float32, several times slower and larger than on its CPU kernels, because {error}"
        return MlxKernels(as_float32=True, deterministic=deterministic, fallback=why)
