"""The target: a Llama whose residual stream can be tapped for the draft."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx

from minicpm_edge.models.attention import (
    ChainLayout,
    Segment,
    TreeLayout,
    attend,
    is_chain,
    join_rows,
    positions_of,
    split_rows,
)
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.models.layer import Layer
from minicpm_edge.models.matrix import Tensors
from minicpm_edge.models.wide import WideProducts

# The GPU starts on the layers built so far while Python builds the rest.
_START_AFTER_LAYERS = (0, 2, 9)


class TargetOutput(NamedTuple):
    hidden: mx.array | None  # [wanted rows, hidden], before the last norm
    taps: mx.array | None  # [rows, taps * hidden]
    written: list[list[mx.array]]  # for each segment that is a tree, each layer's new keys and then its values


class Target:
    def __init__(self, config: TargetConfig, tensors: Tensors) -> None:
        self.config = config
        self.embed_tokens = tensors.matrix("model.embed_tokens")
        self.layers = [Layer.read(config, tensors, f"model.layers.{i}") for i in range(config.num_hidden_layers)]
        self.norm = tensors.array("model.norm.weight")
        self.lm_head = self.embed_tokens if config.tie_word_embeddings else tensors.matrix("lm_head")
        self.dtype = self.embed_tokens.dtype
        self.wide = WideProducts(self.layers[0].after.down_proj)

    def parts(self) -> dict[str, object]:
        """The weights by `part_of`, in pieces small enough to load one at a time."""
        layers = {f"model.layers.{index}": layer for index, layer in enumerate(self.layers)}
        head = {} if self.config.tie_word_embeddings else {"lm_head": self.lm_head}
        return {"model.embed_tokens": self.embed_tokens, **layers, "model.norm": self.norm, **head}

    def __call__(self, tokens: mx.array, segments: Sequence[Segment], tapped: Sequence[int] = ()) -> TargetOutput:
        """All rows share each product, so the weights are read once. Each segment attends to its own cache."""
        layouts = [ChainLayout(s) if is_chain(s.parents) else TreeLayout(s) for s in segments]
        if any(isinstance(layout, TreeLayout) for layout in layouts):
            positions = mx.array([position for layout in layouts for position in layout.positions])
        else:
            positions = positions_of(segments)
        *cuts, rows = ends = list(accumulate(segment.rows for segment in segments))
        wanted = [row for segment, end in zip(segments, ends, strict=True) for row in range(end - segment.wanted, end)]
        x = self.embed_tokens.rows(tokens)
        leaving: dict[int, mx.array] = {}
        written: list[list[mx.array]] = [[] for _ in segments]
        for index, layer in enumerate(
            map(Layer.unpacked, self.layers) if self.wide.unpacking_pays(rows) else self.layers
        ):
            # Of a prompt's rows, nothing reads more from the last layer than its keys and values.
            thinning = len(wanted) < rows and index == len(self.layers) - 1 and index not in tapped
            parts = [split_rows(whole, cuts) for whole in layer.before_attention(x, positions)]
            attended = []
            for segment, layout, new, queries, keys, values in zip(segments, layouts, written, *parts, strict=True):
                segment.cache.write(index, segment.start, keys, values)
                if isinstance(layout, TreeLayout):
                    new += [keys, values]
                if not thinning or segment.wanted == segment.rows:
                    attended.append(layout.attend(index, queries))
                elif segment.wanted:
                    seen = segment.cache.read(index, 0, segment.start + segment.rows)
                    attended.append(attend(queries[:, :, -segment.wanted :], seen[0], seen[1], "causal"))
            if attended:
                x = layer.after_attention(x[mx.array(wanted)] if thinning else x, join_rows(attended))
            if index in tapped:
                leaving[index] = x
            if index in _START_AFTER_LAYERS:
                mx.async_eval(x)
        taps = mx.concatenate([leaving[index] for index in tapped], axis=-1) if tapped else None
        hidden = None if not wanted else x if x.shape[0] == len(wanted) else x[mx.array(wanted)]
        return TargetOutput(hidden, taps, written)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.lm_head(mx.fast.rms_norm(hidden, self.norm, self.config.rms_norm_eps))
