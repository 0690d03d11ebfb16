"""The DSpark draft, with its Markov and confidence heads. docs/decoding.md gives the algorithm."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from minicpm_edge.models.attention import Segment, attend_to_all, join_rows, positions_of, split_rows
from minicpm_edge.models.config import DraftConfig
from minicpm_edge.models.layer import Layer, rope
from minicpm_edge.models.matrix import Tensors, fuse, project
from minicpm_edge.models.target import Target


class Draft:
    def __init__(self, config: DraftConfig, tensors: Tensors, target: Target, rough_head: bool = False) -> None:
        """`rough_head` makes a 4-bit copy of a wider head, for finding candidates with fewer bytes read."""
        self.config = config
        self.embed_tokens, self.lm_head = target.embed_tokens, target.lm_head
        self.rough_head = self.lm_head.packed(4) if rough_head and self.lm_head.bits > 6 else None
        self.fc = tensors.matrix("fc")
        self.hidden_norm = tensors.array("hidden_norm.weight")
        prefixes = [f"layers.{i}" for i in range(config.num_hidden_layers)]
        self.layers = [Layer.read(config, tensors, prefix, self._qk_norm(tensors, prefix)) for prefix in prefixes]
        # Every layer projects the same context, so one product serves them all.
        self.context_proj = fuse([tensors.matrix(f"{p}.self_attn.{part}_proj") for part in "kv" for p in prefixes])
        k_norms = mx.stack([tensors.array(f"{prefix}.self_attn.k_norm.weight") for prefix in prefixes])
        self.context_k_norm = mx.repeat(k_norms, config.num_key_value_heads, axis=0)[:, None]
        self.norm = tensors.array("norm.weight")
        self.markov_w1 = tensors.matrix("markov_head.markov_w1")
        self.markov_w2 = tensors.matrix("markov_head.markov_w2")
        confidence = tensors.array("confidence_head.proj.weight")[0].astype(mx.float32)
        self.confidence_weights = (confidence[: config.hidden_size, None], confidence[config.hidden_size :])
        self.confidence_bias = tensors.array("confidence_head.proj.bias").astype(mx.float32)

    def _qk_norm(self, tensors: Tensors, prefix: str) -> mx.array:
        q_norm, k_norm = (tensors.array(f"{prefix}.self_attn.{part}_norm.weight") for part in "qk")
        return mx.stack([q_norm] * self.config.num_attention_heads + [k_norm] * self.config.num_key_value_heads)[
            :, None
        ]

    def parts(self) -> dict[str, object]:
        """The weights by `part_of`, in pieces small enough to load one at a time."""
        return {
            "fc": self.fc,
            **{f"layers.{index}": layer for index, layer in enumerate(self.layers)},
            "hidden_norm": (self.hidden_norm, self.context_proj, self.context_k_norm),
            "norm": (self.norm, self.rough_head),
            "markov_head.markov_w1": self.markov_w1,
            "markov_head.markov_w2": self.markov_w2,
            "confidence_head.proj": (self.confidence_weights, self.confidence_bias),
        }

    def absorb(self, taps: mx.array, segments: Sequence[Segment]) -> None:
        """Turn the taps of these segments' rows into context."""
        config, rows = self.config, taps.shape[0]
        context = mx.fast.rms_norm(self.fc(taps), self.hidden_norm, config.rms_norm_eps)
        heads = project(self.context_proj, context).reshape(1, rows, -1, config.head_dim).swapaxes(1, 2)
        keys, values = mx.split(heads, 2, axis=1)  # each [1, layers * kv heads, rows, head_dim]
        keys = mx.fast.rms_norm(keys, None, config.rms_norm_eps) * self.context_k_norm
        mx.async_eval(keys)  # Not the buffers: one that is being waited for cannot be written in place.
        cuts = list(accumulate(segment.rows for segment in segments))[:-1]
        for segment, own_keys, own_values in zip(
            segments, split_rows(keys, cuts), split_rows(values, cuts), strict=True
        ):
            turned = rope(own_keys, config.rope_theta, segment.start)
            by_layer = (mx.split(both, len(self.layers), axis=1) for both in (turned, own_values))
            for index, (layer_keys, layer_values) in enumerate(zip(*by_layer, strict=True)):
                segment.cache.write(index, segment.start, layer_keys, layer_values)

    def __call__(self, anchors: Sequence[int], segments: Sequence[Segment], windows: Sequence[int | None]) -> mx.array:
        """[segments * block, hidden]: a block's row i predicts position start + 1 + i, from its window of context."""
        config, size = self.config, self.config.block_size
        masks = [config.mask_token_id] * (size - 1)
        x = self.embed_tokens.rows(mx.array([token for anchor in anchors for token in (anchor, *masks)]))
        positions, cuts = positions_of(segments), list(range(size, size * len(segments), size))
        for index, layer in enumerate(self.layers):
            parts = [split_rows(whole, cuts) for whole in layer.before_attention(x, positions)]
            attended = []
            for (cache, start, *_), window, queries, keys, values in zip(segments, windows, *parts, strict=True):
                # The block borrows the rows past the context, which spares a copy of the cache.
                cache.write(index, start, keys, values)
                first = max(0, start - window) if window else 0
                attended.append(attend_to_all(queries, *cache.read(index, first, start + size)))
            x = layer.after_attention(x, join_rows(attended))
            if index == 0:
                mx.async_eval(x)
        return mx.fast.rms_norm(x, self.norm, config.rms_norm_eps)

    def confidence(self, hidden: mx.array, previous: mx.array) -> mx.array:
        """Logits [rows, n], for [rows, n, rank] Markov embeddings of the tokens that may come before."""
        on_hidden, on_previous = self.confidence_weights
        return mx.addmm(self.confidence_bias, hidden, on_hidden) + previous @ on_previous
