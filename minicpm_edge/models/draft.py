"""The DSpark draft, with its Markov and confidence heads. docs/decoding.md gives the algorithm."""

import mlx.core as mx

from minicpm_edge.models.attention import attend
from minicpm_edge.models.cache import KVCache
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
        self.confidence_weights = mx.split(confidence, [config.hidden_size])
        self.confidence_bias = tensors.array("confidence_head.proj.bias").astype(mx.float32)

    def _qk_norm(self, tensors: Tensors, prefix: str) -> mx.array:
        q_norm, k_norm = (tensors.array(f"{prefix}.self_attn.{part}_norm.weight") for part in "qk")
        return mx.stack([q_norm] * self.config.num_attention_heads + [k_norm] * self.config.num_key_value_heads)[
            :, None
        ]

    def parts(self) -> list[object]:
        """The weights, in pieces small enough to load one at a time."""
        small = (self.hidden_norm, self.context_k_norm, self.norm, self.confidence_weights, self.confidence_bias)
        return [self.fc, *self.layers, self.context_proj, self.markov_w1, self.markov_w2, small, self.rough_head]

    def absorb(self, taps: mx.array, cache: KVCache, start: int) -> None:
        """Turn the taps of the positions from `start` into context."""
        config, rows = self.config, taps.shape[0]
        cache.reserve(start + rows)
        context = mx.fast.rms_norm(self.fc(taps), self.hidden_norm, config.rms_norm_eps)
        heads = project(self.context_proj, context).reshape(1, rows, -1, config.head_dim).swapaxes(1, 2)
        keys, values = mx.split(heads, 2, axis=1)  # each [1, layers * kv heads, rows, head_dim]
        keys = mx.fast.rms_norm(keys, None, config.rms_norm_eps) * self.context_k_norm
        keys = rope(keys, config.rope_theta, start)
        by_layer = (mx.split(both, len(self.layers), axis=1) for both in (keys, values))
        for index, (layer_keys, layer_values) in enumerate(zip(*by_layer, strict=True)):
            cache.write(index, start, layer_keys, layer_values)

    def __call__(self, anchor: int, cache: KVCache, start: int, window: int | None = None) -> mx.array:
        """[block, hidden]: row i predicts position start + 1 + i, from the last `window` rows of context."""
        config = self.config
        first, end = max(0, start - window) if window else 0, start + config.block_size
        cache.reserve(end)
        x = self.embed_tokens.rows(mx.array([anchor] + [config.mask_token_id] * (config.block_size - 1)))
        position = mx.array(start)
        for index, layer in enumerate(self.layers):
            queries, keys, values = layer.before_attention(x, position)
            # The block borrows the rows past the context, which spares a copy of the cache.
            cache.write(index, start, keys, values)
            x = layer.after_attention(x, attend(queries, *cache.read(index, first, end), mask=None))
        return mx.fast.rms_norm(x, self.norm, config.rms_norm_eps)

    def confidence(self, hidden: mx.array, previous: mx.array) -> mx.array:
        """Logits [block, n], for [block, n, rank] Markov embeddings of the tokens that may come before."""
        on_hidden, on_previous = self.confidence_weights
        return (hidden @ on_hidden + self.confidence_bias)[:, None] + previous @ on_previous
