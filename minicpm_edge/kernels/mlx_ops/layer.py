"""The layer of models/layer.py as two compiled functions: the part before attention, and the part after it."""

from typing import NamedTuple

import mlx.core as mx

from minicpm_edge.kernels.interface import AttentionShape, LayerWeights
from minicpm_edge.kernels.matrix import Matrix, project

# A compiled function keeps one trace for each shape. A round has few shapes, and a prefill has many.
MAX_COMPILED_ROWS = 64
QueriesKeysValues = tuple[mx.array, mx.array, mx.array]


class AttentionInput(NamedTuple):
    input_layernorm: mx.array
    qkv_proj: tuple[Matrix, ...]
    qk_norm: mx.array | None  # [query heads + key heads, 1, head_dim]
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope_theta: float


class AttentionOutput(NamedTuple):
    o_proj: Matrix
    post_attention_layernorm: mx.array
    gate_up_proj: tuple[Matrix, ...]
    down_proj: Matrix
    eps: float


def rope(x: mx.array, theta: float, offset: mx.array | int) -> mx.array:
    return mx.fast.rope(x, x.shape[-1], traditional=False, base=theta, scale=1.0, offset=offset)


def _before_attention(w: AttentionInput, x: mx.array, positions: mx.array) -> QueriesKeysValues:
    qkv = project(w.qkv_proj, mx.fast.rms_norm(x, w.input_layernorm, w.eps))
    # RoPE takes one offset for each batch entry, so the rows of several requests go on the batch axis.
    by_row = positions.ndim == 1
    rows = x.shape[0]
    qkv = qkv.reshape(rows, -1, 1, w.head_dim) if by_row else qkv.reshape(1, rows, -1, w.head_dim).swapaxes(1, 2)
    qk, values = mx.split(qkv, [w.heads + w.kv_heads], axis=1)
    if w.qk_norm is not None:
        qk = mx.fast.rms_norm(qk, None, w.eps) * w.qk_norm
    qk = rope(qk, w.rope_theta, positions)
    if by_row:
        qk, values = qk.swapaxes(0, 2), values.swapaxes(0, 2)
    queries, keys = mx.split(qk, [w.heads], axis=1)
    return queries, keys, values


def _after_attention(w: AttentionOutput, x: mx.array, attended: mx.array) -> mx.array:
    x = x + w.o_proj(attended.swapaxes(1, 2).reshape(x.shape[0], -1))
    normed = mx.fast.rms_norm(x, w.post_attention_layernorm, w.eps)
    gate, up = mx.split(project(w.gate_up_proj, normed), 2, axis=-1)
    return x + w.down_proj(_swiglu(gate, up))


# Weights are arguments, not captures, so that all layers share one trace and no trace keeps them alive.
_compiled_before = mx.compile(_before_attention)
_compiled_after = mx.compile(_after_attention)
_swiglu = mx.compile(lambda gate, up: gate * mx.sigmoid(gate) * up, shapeless=True)


class MlxLayer(NamedTuple):
    before: AttentionInput
    after: AttentionOutput

    @classmethod
    def of(cls, heads: AttentionShape, w: LayerWeights) -> "MlxLayer":
        return cls(
            AttentionInput(w.input_layernorm, w.qkv_proj, w.qk_norm, *heads),
            AttentionOutput(w.o_proj, w.post_attention_layernorm, w.gate_up_proj, w.down_proj, heads.eps),
        )

    def unpacked(self) -> "MlxLayer":
        """This layer with dense matrices. They are lazy, so each exists only while it is used."""
        before, after = self
        qkv, gate_up = (
            tuple(Matrix(matrix.dense()) for matrix in fused) for fused in (before.qkv_proj, after.gate_up_proj)
        )
        o, down = Matrix(after.o_proj.dense()), Matrix(after.down_proj.dense())
        return MlxLayer(before._replace(qkv_proj=qkv), after._replace(o_proj=o, gate_up_proj=gate_up, down_proj=down))

    def before_attention(self, x: mx.array, positions: mx.array) -> QueriesKeysValues:
        """From [rows, hidden] to queries, keys and values, each [1, heads, rows, head_dim].

        `positions` is the first row's position for a single segment, and otherwise one position for each row.
        """
        stretch = _compiled_before if x.shape[0] <= MAX_COMPILED_ROWS else _before_attention
        return stretch(self.before, x, positions)

    def after_attention(self, x: mx.array, attended: mx.array) -> mx.array:
        stretch = _compiled_after if x.shape[0] <= MAX_COMPILED_ROWS else _after_attention
        return stretch(self.after, x, attended)
