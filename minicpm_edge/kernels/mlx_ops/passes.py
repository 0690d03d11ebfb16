"""A pass as MLX's graph: all rows share each product, and each segment attends to its own cache."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from minicpm_edge.kernels.interface import AttentionShape, Segment, wanted_rows
from minicpm_edge.kernels.mlx_ops.attention import (
    CausalAttention,
    attend,
    attend_to_all,
    join_rows,
    positions_of,
    split_rows,
)
from minicpm_edge.kernels.mlx_ops.layer import MlxLayer, rope
from minicpm_edge.kernels.mlx_ops.wide import WideProducts

# The GPU starts on the layers built so far while Python builds the rest.
_START_AFTER_LAYERS = (0, 2, 9)


def _cuts(segments: Sequence[Segment]) -> list[int]:
    return list(accumulate(segment.rows for segment in segments))[:-1]


class CausalPass:
    def __init__(self, segments: Sequence[Segment], wide: WideProducts) -> None:
        self._segments, self._wide, self._cuts = segments, wide, _cuts(segments)
        self._attentions, self._positions = [CausalAttention(s) for s in segments], positions_of(segments)
        self._unpacks = False
        # A running pass keeps the GPU busy anyway. It also still holds the caches, so an early write would copy them.
        self._start_after = () if segments[0].runs_ahead else _START_AFTER_LAYERS

    def layer(self, index: int, layer: MlxLayer, x: mx.array, wanted_only: bool = False) -> mx.array:
        if index == 0:
            self._unpacks = self._wide.unpacking_pays(layer.after.down_proj, x.shape[0])
        if self._unpacks:
            layer = layer.unpacked()
        parts = [split_rows(whole, self._cuts) for whole in layer.before_attention(x, self._positions)]
        attended = []
        for segment, attention, queries, keys, values in zip(self._segments, self._attentions, *parts, strict=True):
            segment.cache.write(index, segment.start, keys, values)
            if not wanted_only or segment.wanted == segment.rows:
                attended.append(attention.attend(index, queries))
            elif segment.wanted:
                seen = segment.cache.read(index, 0, segment.start + segment.rows)
                attended.append(attend(queries[:, :, -segment.wanted :], seen[0], seen[1], "causal"))
        if not attended:
            return x[:0]
        x = layer.after_attention(x[mx.array(wanted_rows(self._segments))] if wanted_only else x, join_rows(attended))
        if index in self._start_after:
            mx.async_eval(x)
        return x


class BlockPass:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments, self._cuts, self._positions = segments, _cuts(segments), positions_of(segments)

    def layer(self, index: int, layer: MlxLayer, x: mx.array, wanted_only: bool = False) -> mx.array:
        parts = [split_rows(whole, self._cuts) for whole in layer.before_attention(x, self._positions)]
        attended = []
        for segment, queries, keys, values in zip(self._segments, *parts, strict=True):
            segment.cache.write(index, segment.start, keys, values)
            seen = segment.cache.read(index, segment.first, segment.start + segment.rows)
            attended.append(attend_to_all(queries, *seen))
        x = layer.after_attention(x, join_rows(attended))
        if index == 0:
            mx.async_eval(x)
        return x


def write_context(heads: AttentionShape, segments: Sequence[Segment], projected: mx.array, k_norm: mx.array) -> None:
    layers, cuts = k_norm.shape[0] // heads.keys, _cuts(segments)
    by_head = projected.reshape(1, projected.shape[0], -1, heads.size).swapaxes(1, 2)
    keys, values = mx.split(by_head, 2, axis=1)  # each [1, layers * key heads, rows, head_dim]
    keys = mx.fast.rms_norm(keys, None, heads.eps) * k_norm
    # This evaluates the keys and not the cache's buffers, because a buffer that is being evaluated cannot be written in
    # place.
    mx.async_eval(keys)
    for segment, own_keys, own_values in zip(segments, split_rows(keys, cuts), split_rows(values, cuts), strict=True):
        rotated = rope(own_keys, heads.rope_theta, segment.start)
        by_layer = (mx.split(both, layers, axis=1) for both in (rotated, own_values))
        for index, (layer_keys, layer_values) in enumerate(zip(*by_layer, strict=True)):
            segment.cache.write(index, segment.start, layer_keys, layer_values)
