"""The target: a Llama that can also give the hidden states after some layers, for the draft."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from minicpm_edge.kernels.interface import Kernels, Segment, wanted_rows
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.models.layer import attention_shape, read_layer
from minicpm_edge.models.tensors import Tensors


class TargetOutput(NamedTuple):
    hidden: mx.array | None  # [wanted rows, hidden], before the last norm
    aux_states: mx.array | None  # [rows, auxiliary layers * hidden]


class Target:
    def __init__(self, config: TargetConfig, tensors: Tensors, kernels: Kernels) -> None:
        self.config, self.kernels, self._attention = config, kernels, attention_shape(config)
        self.cache_dtype = kernels.cache_dtype(tensors.packed) or tensors.dtype
        self.embed_tokens = kernels.linear(tensors.matrix("model.embed_tokens"))
        prefixes = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        self.layers = [
            kernels.layer(self._attention, read_layer(config, tensors, prefix).fused()) for prefix in prefixes
        ]
        self.norm = tensors.array("model.norm.weight")
        self.lm_head = self.embed_tokens if config.tie_word_embeddings else kernels.linear(tensors.matrix("lm_head"))

    def parts(self) -> dict[str, object]:
        """The weights by `part_of`, in pieces small enough to load one at a time."""
        layers = {f"model.layers.{index}": layer for index, layer in enumerate(self.layers)}
        head = {} if self.config.tie_word_embeddings else {"lm_head": self.lm_head}
        return {"model.embed_tokens": self.embed_tokens, **layers, "model.norm": self.norm, **head}

    def __call__(self, tokens: mx.array, segments: Sequence[Segment], aux_layers: Sequence[int] = ()) -> TargetOutput:
        """All rows share each product, so the weights are read once. Each segment attends to its own cache."""
        run, wanted = self.kernels.causal_pass(self._attention, segments), wanted_rows(segments)
        x = self.embed_tokens.rows(tokens)
        outputs: dict[int, mx.array] = {}
        for index, layer in enumerate(self.layers):
            # For rows that need no logits, the last layer only has to write keys and values.
            wanted_only = index == len(self.layers) - 1 and len(wanted) < tokens.size and index not in aux_layers
            x = run.layer(index, layer, x, wanted_only)
            if index in aux_layers:
                outputs[index] = x
        aux_states = mx.concatenate([outputs[index] for index in aux_layers], axis=-1) if aux_layers else None
        hidden = None if not wanted else x if x.shape[0] == len(wanted) else x[mx.array(wanted)]
        return TargetOutput(hidden, aux_states)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.lm_head(self.kernels.rms_norm(hidden, self.norm, self.config.rms_norm_eps))
