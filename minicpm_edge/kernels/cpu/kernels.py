"""Our CPU kernels behind the `Kernels` interface. Activations are float32, and a layer is one node of MLX's graph."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx

from minicpm_edge.kernels.interface import AttentionShape, Choice, DraftHeads, LayerWeights, Segment
from minicpm_edge.kernels.matrix import Matrix
from minicpm_edge.options import Sampling

# Products take 128 rows at a time, so a longer chunk would only take more memory.
_MAX_CHUNK = 256


class _CpuLinear(NamedTuple):
    arrays: list[mx.array]
    product: Any
    table: Any  # the first matrix, for looking up rows
    lora: tuple[mx.array, mx.array] | None

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.product(x)
        return y

    def rows(self, ids: mx.array) -> mx.array:
        rows: mx.array = self.table.rows(ids)
        return rows + self.lora[1][ids].astype(mx.float32) @ self.lora[0] if self.lora else rows


class _CpuLayer(NamedTuple):
    arrays: list[mx.array]
    native: Any


class _CpuPass:
    def __init__(self, native: ModuleType, heads: AttentionShape, segments: Sequence[Segment], causal: bool) -> None:
        self._native = native.begin_pass(*heads, [(s.first, s.start, s.rows, s.wanted) for s in segments], causal)
        self._caches = [segment.cache.buffers for segment in segments]

    def layer(self, index: int, layer: _CpuLayer, x: mx.array, wanted_only: bool = False) -> mx.array:
        outputs: list[mx.array] = self._native.layer(layer.native, x, self._buffers(index), wanted_only)
        self._replace(index, outputs[1:])
        return outputs[0]

    def write_context(self, projected: mx.array, k_norm: mx.array, layers: int) -> None:
        before = [buffer for index in range(layers) for buffer in self._buffers(index)]
        buffers, count = self._native.write_context(projected, k_norm, before), 2 * len(self._caches)
        mx.async_eval(buffers)  # Otherwise a paused draft would keep all its inputs alive.
        for index in range(layers):
            self._replace(index, buffers[index * count : (index + 1) * count])

    def _buffers(self, layer: int) -> list[mx.array]:
        return [buffer for cache in self._caches for buffer in cache[2 * layer : 2 * layer + 2]]

    def _replace(self, layer: int, buffers: list[mx.array]) -> None:
        for index, cache in enumerate(self._caches):
            cache[2 * layer : 2 * layer + 2] = buffers[2 * index : 2 * index + 2]


class CpuKernels:
    as_float32, fallback = False, ""
    # Here, rescoring the candidates with the full head would cost as much as a 4-bit copy of the head saves.
    uses_rough_head = False

    def __init__(self, native: ModuleType, threads: int | None) -> None:
        self._native, self.name, self.threads = native, f"ours for {native.INSTRUCTIONS}", threads

    def set_threads(self, count: int) -> None:
        """For the whole process. `threads` stays the usual number."""
        self._native.set_threads(count)

    def cache_dtype(self, packed: bool) -> mx.Dtype:
        return mx.uint8 if packed else mx.float32

    def largest_chunk(self, length: int) -> int:
        return _MAX_CHUNK

    def _tiled(self, matrix: Matrix) -> Any:
        if matrix.scales is None:
            return self._native.dense_matrix(matrix.weight)
        return self._native.packed_matrix(*matrix.arrays, matrix.group_size, matrix.bits)

    def linear(self, *matrices: Matrix) -> _CpuLinear:
        parts = [(self._tiled(m), m.lora and tuple(map(self._native.dense_matrix, m.lora))) for m in matrices]
        product = self._native.linear(parts)
        return _CpuLinear(product.arrays, product, parts[0][0], matrices[0].lora)

    def layer(self, heads: AttentionShape, weights: LayerWeights) -> _CpuLayer:
        fused = (weights.qkv_proj, [weights.o_proj], weights.gate_up_proj, [weights.down_proj])
        norms = (weights.input_layernorm, weights.post_attention_layernorm, weights.qk_norm)
        native = self._native.layer(
            [self.linear(*matrices).product for matrices in fused],
            *(None if norm is None else norm.astype(mx.float32) for norm in norms),
        )
        return _CpuLayer(native.arrays, native)

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        normed: mx.array = self._native.rms_norm(x, weight.astype(mx.float32), eps)
        return normed

    def causal_pass(self, heads: AttentionShape, segments: Sequence[Segment]) -> _CpuPass:
        return _CpuPass(self._native, heads, segments, causal=True)

    def block_pass(self, heads: AttentionShape, segments: Sequence[Segment]) -> _CpuPass:
        return _CpuPass(self._native, heads, segments, causal=False)

    def write_context(
        self, heads: AttentionShape, segments: Sequence[Segment], projected: mx.array, k_norm: mx.array
    ) -> None:
        layers = k_norm.shape[0] // heads.keys
        self.block_pass(heads, segments).write_context(projected, k_norm.astype(mx.float32), layers)

    def lattice(
        self, heads: DraftHeads, hidden: mx.array, noise: mx.array | None, anchors: Sequence[int], width: int
    ) -> tuple[mx.array, mx.array, mx.array]:
        assert isinstance(heads.markov_w1, _CpuLinear)
        assert isinstance(heads.markov_w2, _CpuLinear)
        candidates, scores, previous = self._native.draft_chains(
            heads.markov_w1.table, heads.markov_w2.table, heads.lm_head(hidden), noise, anchors, width
        )
        return candidates, scores, previous

    def gumbel(self, key: mx.array, rows: int, vocab_size: int) -> mx.array:
        noise: mx.array = self._native.gumbel(key, rows, vocab_size)
        return noise

    def peaks(self, logits: mx.array) -> mx.array:
        peaks: mx.array = self._native.peaks(logits)
        return peaks

    def argmax(self, logits: mx.array) -> mx.array:
        tokens: mx.array = self._native.argmax(logits)
        return tokens

    def sample(self, logits: mx.array, noise: mx.array, settings: Sampling) -> Choice:
        top_k = min(settings.top_k, logits.shape[-1])
        return Choice(self._native.sample(logits, noise, settings.temperature, top_k, settings.top_p, settings.min_p))
