"""What the reply so far, and the caller's biases, do to the logits."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from minicpm_edge.options import Sampling


def penalized(logits: mx.array, settings: Sampling, uses: Mapping[int, int], drafted: Sequence[int]) -> mx.array:
    """Each row also counts the draft tokens before it, as if they were committed."""
    penalty = settings.repetition_penalty
    if not uses or (penalty == 1 and not settings.presence_penalty and not settings.frequency_penalty):
        return logits
    used = dict.fromkeys(drafted, 0) | dict(uses)
    each_row = np.tile(np.array(list(used.values()), np.float32), (1 + len(drafted), 1))
    # The draft tokens come first among the columns.
    columns = dict(zip(used, range(len(drafted)), strict=False))
    for row, token in enumerate(drafted, start=1):
        each_row[row:, columns[token]] += 1
    ids, counts = mx.array(list(used), mx.uint32), mx.array(each_row)
    logits, places = logits.astype(mx.float32), mx.broadcast_to(ids, counts.shape)
    before = mx.take_along_axis(logits, places, axis=1)
    lowered = mx.where(before > 0, before / penalty, before * penalty)
    lowered = lowered - settings.presence_penalty - settings.frequency_penalty * counts
    return mx.put_along_axis(logits, places, mx.where(counts > 0, lowered, before), axis=1)


def biased(logits: mx.array, bias: Mapping[int, float] | None) -> mx.array:
    if not bias:
        return logits
    return logits + mx.zeros(logits.shape[1]).at[mx.array(list(bias))].add(mx.array(list(bias.values())))
