"""MLX's own operations behind the `Kernels` interface."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from minicpm_edge.kernels.interface import AttentionShape, LayerWeights, Linear, Segment
from minicpm_edge.kernels.matrix import Matrix, project
from minicpm_edge.kernels.mlx_ops import lattice, passes, sampling
from minicpm_edge.kernels.mlx_ops.layer import MlxLayer
from minicpm_edge.kernels.mlx_ops.wide import WideProducts

MAX_CHUNK = 512


def on_gpu() -> bool:
    return bool(mx.default_device().type == mx.gpu)


class _SideBySide(NamedTuple):
    matrices: tuple[Matrix, ...]

    def __call__(self, x: mx.array) -> mx.array:
        return project(self.matrices, x)

    def rows(self, ids: mx.array) -> mx.array:
        return self.matrices[0].rows(ids)


class MlxKernels:
    def __init__(self, as_float32: bool = False, deterministic: bool = False, fallback: str = "") -> None:
        """`deterministic` kernels follow no timings, so that 16-bit rounding repeats from run to run."""
        self.name = "MLX in float32" if as_float32 else "MLX"
        self.as_float32, self.uses_rough_head = as_float32, not as_float32
        self.fallback = fallback
        self.threads: int | None = None
        self.wide = WideProducts(follows_timings=not deterministic)

    def cache_dtype(self, packed: bool) -> mx.Dtype | None:
        return mx.float32 if self.as_float32 else None

    def largest_chunk(self, length: int) -> int:
        # On a CPU, MLX has no fused attention, and holds chunk x context scores for each head.
        return MAX_CHUNK if on_gpu() else max(8, min(MAX_CHUNK, MAX_CHUNK * 2048 // (length + MAX_CHUNK)))

    def linear(self, *matrices: Matrix) -> Linear:
        return matrices[0] if len(matrices) == 1 else _SideBySide(matrices)

    def layer(self, heads: AttentionShape, weights: LayerWeights) -> MlxLayer:
        return MlxLayer.of(heads, weights)

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def causal_pass(self, heads: AttentionShape, segments: Sequence[Segment]) -> passes.CausalPass:
        return passes.CausalPass(segments, self.wide)

    def block_pass(self, heads: AttentionShape, segments: Sequence[Segment]) -> passes.BlockPass:
        return passes.BlockPass(segments)

    def peaks(self, logits: mx.array) -> mx.array:
        return logits.max(-1, keepdims=True)

    def argmax(self, logits: mx.array) -> mx.array:
        return mx.argmax(logits, axis=-1)

    def gumbel(self, key: mx.array, rows: int, vocab_size: int) -> mx.array:
        return sampling.gumbel(key, rows, vocab_size)

    write_context = staticmethod(passes.write_context)
    lattice = staticmethod(lattice.lattice)
    sample = staticmethod(sampling.sample)
