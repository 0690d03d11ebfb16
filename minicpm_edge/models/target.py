"""The target: a Llama whose residual stream can be tapped for the draft."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from minicpm_edge.models.attention import ChainLayout, TreeLayout, is_chain
from minicpm_edge.models.cache import KVCache
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.models.layer import Layer
from minicpm_edge.models.matrix import Tensors

# The GPU starts on the layers built so far while Python builds the rest.
_START_AFTER_LAYERS = (1, 9)


@dataclass(frozen=True)
class TargetOutput:
    hidden: mx.array  # [rows, hidden], before the last norm
    taps: mx.array | None  # [rows, taps * hidden]
    written: list[mx.array]  # for a tree, each layer's new keys and then its values


class Target:
    def __init__(self, config: TargetConfig, tensors: Tensors) -> None:
        self.config = config
        self.embed_tokens = tensors.matrix("model.embed_tokens")
        self.layers = [Layer.read(config, tensors, f"model.layers.{i}") for i in range(config.num_hidden_layers)]
        self.norm = tensors.array("model.norm.weight")
        self.lm_head = self.embed_tokens if config.tie_word_embeddings else tensors.matrix("lm_head")
        self.dtype = self.embed_tokens.dtype

    def parts(self) -> list[object]:
        """The weights, in pieces small enough to load one at a time."""
        head = [] if self.config.tie_word_embeddings else [self.lm_head]
        return [self.embed_tokens, *self.layers, self.norm, *head]

    def __call__(
        self, tokens: mx.array, cache: KVCache, start: int, parents: Sequence[int] = (), tapped: Sequence[int] = ()
    ) -> TargetOutput:
        """Run rows after the cache's first `start`: a chain, unless `parents` makes them a tree."""
        end = start + tokens.size
        cache.reserve(end)
        layout = ChainLayout(start) if is_chain(parents) else TreeLayout(start, parents)
        x = self.embed_tokens.rows(tokens)
        leaving, written = {}, []
        for index, layer in enumerate(self.layers):
            queries, keys, values = layer.before_attention(x, layout.positions)
            cache.write(index, start, keys, values)
            x = layer.after_attention(x, layout.attend(queries, *cache.read(index, 0, end)))
            if index in tapped:
                leaving[index] = x
            if isinstance(layout, TreeLayout):
                written += [keys, values]
            if index in _START_AFTER_LAYERS:
                mx.async_eval(x)
        taps = mx.concatenate([leaving[index] for index in tapped], axis=-1) if tapped else None
        return TargetOutput(x, taps, written)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.lm_head(mx.fast.rms_norm(hidden, self.norm, self.config.rms_norm_eps))
