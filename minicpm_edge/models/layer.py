"""The transformer layer of both models, with its weights named as in a checkpoint.

`DecoderLayer.__call__` defines what a layer computes. The models run the kernels' fused forms of it, which have a KV
cache and take several requests at once. The tests hold every fused form to this one.
"""

from dataclasses import dataclass

import mlx.core as mx

from minicpm_edge.kernels.interface import AttentionShape, LayerWeights
from minicpm_edge.kernels.matrix import Matrix, fuse
from minicpm_edge.models.config import StackConfig
from minicpm_edge.models.tensors import Tensors


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    return x * mx.rsqrt(mx.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def rope(x: mx.array, theta: float) -> mx.array:
    """Rotates [heads, rows, head_dim] by each row's position. Feature i is paired with feature i + head_dim / 2."""
    first, second = mx.split(x, 2, axis=-1)
    half = first.shape[-1]
    angles = mx.arange(x.shape[-2])[:, None] * theta ** (-mx.arange(half) / half)
    cos, sin = mx.cos(angles), mx.sin(angles)
    return mx.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def attention(queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array) -> mx.array:
    """Each is [heads, rows, head_dim]. `mask` is [query rows, key rows], and is true where a row may look."""
    group = queries.shape[0] // keys.shape[0]  # This many query heads share one head of keys and values.
    keys, values = mx.repeat(keys, group, axis=0), mx.repeat(values, group, axis=0)
    scores = queries @ keys.swapaxes(1, 2) * queries.shape[-1] ** -0.5
    return mx.softmax(mx.where(mask, scores, -mx.inf), axis=-1) @ values


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    config: StackConfig
    input_layernorm: mx.array
    q_proj: Matrix
    k_proj: Matrix
    v_proj: Matrix
    o_proj: Matrix
    post_attention_layernorm: mx.array
    gate_proj: Matrix
    up_proj: Matrix
    down_proj: Matrix
    # The target's layers are Llama's. The draft's are Qwen3's, which add these two.
    q_norm: mx.array | None = None
    k_norm: mx.array | None = None

    def __call__(self, x: mx.array, mask: mx.array) -> mx.array:
        """`x` is [rows, hidden], from position 0 on."""
        eps = self.config.rms_norm_eps
        x = x + self.self_attn(rms_norm(x, self.input_layernorm, eps), mask)
        return x + self.mlp(rms_norm(x, self.post_attention_layernorm, eps))

    def self_attn(self, x: mx.array, mask: mx.array) -> mx.array:
        config, rows = self.config, x.shape[0]
        queries, keys, values = (
            proj(x).reshape(rows, -1, config.head_dim).swapaxes(0, 1)  # [heads, rows, head_dim]
            for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            queries = rms_norm(queries, self.q_norm, config.rms_norm_eps)
            keys = rms_norm(keys, self.k_norm, config.rms_norm_eps)
        attended = attention(rope(queries, config.rope_theta), rope(keys, config.rope_theta), values, mask)
        return self.o_proj(attended.swapaxes(0, 1).reshape(rows, -1))

    def mlp(self, x: mx.array) -> mx.array:
        gate = self.gate_proj(x)
        return self.down_proj(gate * mx.sigmoid(gate) * self.up_proj(x))

    def fused(self) -> LayerWeights:
        """The weights as the kernels take them: matrices that read the same input are stacked into one."""
        qk_norm = None
        if self.q_norm is not None and self.k_norm is not None:
            per_head = [self.q_norm] * self.config.num_attention_heads + [self.k_norm] * self.config.num_key_value_heads
            qk_norm = mx.stack(per_head)[:, None]
        return LayerWeights(
            input_layernorm=self.input_layernorm,
            qkv_proj=fuse([self.q_proj, self.k_proj, self.v_proj]),
            qk_norm=qk_norm,
            o_proj=self.o_proj,
            post_attention_layernorm=self.post_attention_layernorm,
            gate_up_proj=fuse([self.gate_proj, self.up_proj]),
            down_proj=self.down_proj,
        )


def read_layer(config: StackConfig, tensors: Tensors, prefix: str, has_qk_norm: bool = False) -> DecoderLayer:
    return DecoderLayer(
        config=config,
        input_layernorm=tensors.array(f"{prefix}.input_layernorm.weight"),
        q_proj=tensors.matrix(f"{prefix}.self_attn.q_proj"),
        k_proj=tensors.matrix(f"{prefix}.self_attn.k_proj"),
        v_proj=tensors.matrix(f"{prefix}.self_attn.v_proj"),
        o_proj=tensors.matrix(f"{prefix}.self_attn.o_proj"),
        post_attention_layernorm=tensors.array(f"{prefix}.post_attention_layernorm.weight"),
        gate_proj=tensors.matrix(f"{prefix}.mlp.gate_proj"),
        up_proj=tensors.matrix(f"{prefix}.mlp.up_proj"),
        down_proj=tensors.matrix(f"{prefix}.mlp.down_proj"),
        q_norm=tensors.array(f"{prefix}.self_attn.q_norm.weight") if has_qk_norm else None,
        k_norm=tensors.array(f"{prefix}.self_attn.k_norm.weight") if has_qk_norm else None,
    )


def attention_shape(config: StackConfig) -> AttentionShape:
    return AttentionShape(
        config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.rms_norm_eps, config.rope_theta
    )
