"""The DSpark draft, with its Markov and confidence heads. docs/decoding.md gives the algorithm."""

from collections.abc import Sequence

import mlx.core as mx

from minicpm_edge.kernels.interface import DraftHeads, Segment
from minicpm_edge.kernels.matrix import Matrix, fuse
from minicpm_edge.models.config import DraftConfig
from minicpm_edge.models.layer import attention_shape, read_layer
from minicpm_edge.models.target import Target
from minicpm_edge.models.tensors import Tensors


class Draft:
    def __init__(self, config: DraftConfig, tensors: Tensors, target: Target) -> None:
        self.config, self.kernels, self._attention = config, (kernels := target.kernels), attention_shape(config)
        self.embed_tokens, head = target.embed_tokens, target.lm_head
        self.fc = kernels.linear(tensors.matrix("fc"))
        self.hidden_norm = tensors.array("hidden_norm.weight")
        prefixes = [f"layers.{i}" for i in range(config.num_hidden_layers)]
        self.layers = [
            kernels.layer(self._attention, read_layer(config, tensors, p, has_qk_norm=True).fused()) for p in prefixes
        ]
        # Every layer projects the same context, so one product serves them all.
        projections = [tensors.matrix(f"{prefix}.self_attn.{part}_proj") for part in "kv" for prefix in prefixes]
        self.context_proj = kernels.linear(*fuse(projections))
        k_norms = mx.stack([tensors.array(f"{prefix}.self_attn.k_norm.weight") for prefix in prefixes])
        self.context_k_norm = mx.repeat(k_norms, config.num_key_value_heads, axis=0)[:, None]
        self.norm = tensors.array("norm.weight")
        self.heads = DraftHeads(
            head,
            head.packed(4) if kernels.uses_rough_head and isinstance(head, Matrix) and head.bits > 6 else None,
            *(kernels.linear(tensors.matrix(f"markov_head.markov_{part}")) for part in ("w1", "w2")),
        )
        confidence = tensors.array("confidence_head.proj.weight")[0].astype(mx.float32)
        self.confidence_weights = (confidence[: config.hidden_size, None], confidence[config.hidden_size :])
        self.confidence_bias = tensors.array("confidence_head.proj.bias").astype(mx.float32)

    def parts(self) -> dict[str, object]:
        """The weights by `part_of`, in pieces small enough to load one at a time."""
        return {
            "fc": self.fc,
            **{f"layers.{index}": layer for index, layer in enumerate(self.layers)},
            "hidden_norm": (self.hidden_norm, self.context_proj, self.context_k_norm),
            "norm": (self.norm, self.heads.rough_head),
            "markov_head.markov_w1": self.heads.markov_w1,
            "markov_head.markov_w2": self.heads.markov_w2,
            "confidence_head.proj": (self.confidence_weights, self.confidence_bias),
        }

    def project(self, aux_states: mx.array, segments: Sequence[Segment]) -> None:
        """Turn the target's auxiliary hidden states for these segments' rows into context."""
        context = self.kernels.rms_norm(self.fc(aux_states), self.hidden_norm, self.config.rms_norm_eps)
        self.kernels.write_context(self._attention, segments, self.context_proj(context), self.context_k_norm)

    def __call__(self, anchors: Sequence[int], segments: Sequence[Segment]) -> mx.array:
        """Returns [segments * block, hidden]. A block's row i predicts position start + 1 + i.

        The block's own keys and values go into the cache past the context, which avoids copying the cache.
        """
        masks = [self.config.mask_token_id] * (self.config.block_size - 1)
        x = self.embed_tokens.rows(mx.array([token for anchor in anchors for token in (anchor, *masks)]))
        run = self.kernels.block_pass(self._attention, segments)
        for index, layer in enumerate(self.layers):
            x = run.layer(index, layer, x)
        return self.kernels.rms_norm(x, self.norm, self.config.rms_norm_eps)

    def confidence(self, hidden: mx.array, previous: mx.array) -> mx.array:
        """Logits [rows, n], for [rows, n, rank] Markov embeddings of the tokens that may come before."""
        on_hidden, on_previous = self.confidence_weights
        return mx.addmm(self.confidence_bias, hidden, on_hidden) + previous @ on_previous
