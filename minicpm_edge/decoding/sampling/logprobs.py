"""The model's own log probabilities of the tokens that it wrote, before penalties, masks and the temperature."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from minicpm_edge.kernels.mlx_ops.largest import largest

Odds = tuple[float, list[tuple[int, float]]]


def read_logprobs(logits: mx.array, tokens: Sequence[int], alternatives: int) -> list[Odds]:
    """For each token: its log probability, and the likeliest tokens with theirs."""
    chosen = logits[: len(tokens)].astype(mx.float32)
    logprobs = chosen - mx.logsumexp(chosen, axis=-1, keepdims=True)
    own = mx.take_along_axis(logprobs, mx.array(list(tokens))[:, None], axis=1)[:, 0]
    arrays = [own, *largest(logprobs, max(1, min(alternatives, logits.shape[1])))]
    mx.eval(arrays)
    read: list[Any] = [array.tolist() for array in arrays]
    return [
        (logprob, sorted(zip(ids, values, strict=True), key=lambda pair: (-pair[1], pair[0]))[:alternatives])
        for logprob, ids, values in zip(*read, strict=True)
    ]
