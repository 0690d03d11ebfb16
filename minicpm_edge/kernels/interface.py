"""What the models and the sampler ask of a set of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from minicpm_edge.kernels.matrix import Matrix
from minicpm_edge.options import Sampling


class Cache(Protocol):
    buffers: list[mx.array]  # a layer's keys, then its values, each [1, heads, capacity, head_dim]

    def write(self, layer: int, start: int, keys: mx.array, values: mx.array) -> None: ...

    def read(self, layer: int, start: int, end: int) -> tuple[mx.array, mx.array]: ...


def cache_row_bytes(head_dim: int, value_bytes: int) -> int:
    """The size of one head's key or value. At one byte a value, it is padded and followed by a float32 scale."""
    return head_dim * value_bytes if value_bytes > 1 else -(-head_dim // 8) * 8 + 4


class Segment(NamedTuple):
    """One request's rows in a pass, which follow the first `start` rows of its cache."""

    cache: Cache
    start: int
    rows: int
    wanted: int = 0  # how many of the last rows need logits
    first: int = 0  # the first row of the cache that a draft's block sees
    runs_ahead: bool = False  # whether it follows a pass that is still running


def wanted_rows(segments: Sequence[Segment]) -> list[int]:
    ends = accumulate(segment.rows for segment in segments)
    return [row for segment, end in zip(segments, ends, strict=True) for row in range(end - segment.wanted, end)]


class AttentionShape(NamedTuple):
    queries: int
    keys: int
    size: int
    eps: float
    rope_theta: float


class LayerWeights(NamedTuple):
    input_layernorm: mx.array
    qkv_proj: tuple[Matrix, ...]
    qk_norm: mx.array | None  # [query heads + key heads, 1, head_dim]
    o_proj: Matrix
    post_attention_layernorm: mx.array
    gate_up_proj: tuple[Matrix, ...]
    down_proj: Matrix


# A layer's weights in a form that only the kernels which made it can read. `arrays_in` finds its arrays.
Layer = Any


class Linear(Protocol):
    def __call__(self, x: mx.array) -> mx.array: ...

    def rows(self, ids: mx.array) -> mx.array:
        """Looks up rows of the matrix by id, as an embedding does."""


class DraftHeads(NamedTuple):
    lm_head: Linear
    rough_head: Linear | None  # a 4-bit copy of lm_head, which finds candidates with fewer bytes read
    markov_w1: Linear
    markov_w2: Linear


class Pass(Protocol):
    """The rows of several segments on their way through the layers."""

    def layer(self, index: int, layer: Layer, x: mx.array, wanted_only: bool = False) -> mx.array:
        """[rows, hidden]. All rows reach the caches; if `wanted_only`, only the wanted ones come back."""


@dataclass(frozen=True)
class Choice:
    tokens: mx.array  # [rows]
    unresolved: mx.array | None = None  # [rows]: where top-p needs more tries,
    resolve: Callable[[int], int] | None = None  # finishes sampling one such row

    @property
    def arrays(self) -> list[mx.array]:
        return [self.tokens] + ([] if self.unresolved is None else [self.unresolved])

    def token(self, row: int) -> int:
        if self.resolve and self.unresolved is not None and integers(self.unresolved)[row]:
            return self.resolve(row)
        return integers(self.tokens)[row]


def integers(array: mx.array) -> list[int]:
    """Wait for a vector, and read it."""
    values: list[int] = array.tolist()  # type: ignore[assignment]
    return values


class Kernels(Protocol):
    name: str  # kernels with the same name compute the same values
    threads: int | None  # None where MLX decides
    as_float32: bool  # whether weights are unpacked as they are loaded
    uses_rough_head: bool
    fallback: str  # if these run in place of faster kernels, a notice that says why

    def cache_dtype(self, packed: bool) -> mx.Dtype | None:
        """The type of the KV cache, which may depend on whether the weights are packed.

        None means the type of the weights.
        """

    def largest_chunk(self, length: int) -> int:
        """The most prompt rows that one pass should read after this much context."""

    def linear(self, *matrices: Matrix) -> Linear:
        """One product for matrices that read the same input. Their outputs are concatenated."""

    def layer(self, heads: AttentionShape, weights: LayerWeights) -> Layer: ...

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array: ...

    def causal_pass(self, heads: AttentionShape, segments: Sequence[Segment]) -> Pass:
        """A pass of the target. A row attends to its cache, and to the rows before it."""

    def block_pass(self, heads: AttentionShape, segments: Sequence[Segment]) -> Pass:
        """A pass of the draft. A row attends to its cache from `first` on, and to its whole segment."""

    def write_context(
        self, heads: AttentionShape, segments: Sequence[Segment], projected: mx.array, k_norm: mx.array
    ) -> None:
        """Writes the draft's caches.

        A row of `projected` has every layer's keys, and then every layer's values. `k_norm` is [layers * heads, 1,
        size].
        """

    def lattice(
        self, heads: DraftHeads, hidden: mx.array, noise: mx.array | None, anchors: Sequence[int], width: int
    ) -> tuple[mx.array, mx.array, mx.array]:
        """Finds `width` candidate tokens for each row of the draft's blocks, and scores them with the Markov head.

        For each row it returns the [width] candidates, their [n, width] scores after each of n possible previous
        tokens, and the [n, rank] Markov embeddings of those tokens. The best score is 0. The n tokens are the
        candidates of the previous row, and one that stands for any other token. On a CPU, n is 1: the best token of the
        previous row.
        """

    def gumbel(self, key: mx.array, rows: int, vocab_size: int) -> mx.array: ...

    def peaks(self, logits: mx.array) -> mx.array:
        """[rows, 1]: each row's largest value, which is not finite if any is NaN."""

    def argmax(self, logits: mx.array) -> mx.array: ...

    def sample(self, logits: mx.array, noise: mx.array, settings: Sampling) -> Choice:
        """For each row, the token with the largest logit / temperature + noise, among those that the filters keep."""
