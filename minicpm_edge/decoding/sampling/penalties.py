"""What the reply so far, and the caller's biases, do to the logits."""

from collections import Counter
from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from minicpm_edge.options import Sampling


def _counts(
    reply: Sequence[int], uses: Mapping[int, int], drafted: Sequence[int], window: int | None
) -> tuple[list[int], np.ndarray]:
    """Tokens, and their [rows, tokens] counts. Each row counts the draft tokens before it as if they were committed."""
    recent = [] if window is None else list(reply[max(0, len(reply) - window) :])
    # For each draft token, the one that it pushes out of the window.
    leaving = [] if window is None else [*[None] * min(window - len(recent), len(drafted)), *recent, *drafted]
    changing = dict.fromkeys([*drafted, *recent], 0)  # These come first among the columns.
    used = changing | dict(uses if window is None else Counter(recent))
    each_row = np.tile(np.array(list(used.values()), np.float32), (1 + len(drafted), 1))
    columns = {token: column for column, token in enumerate(changing)}
    for row, token in enumerate(drafted, start=1):
        each_row[row:, columns[token]] += 1
        if leaving and (left := leaving[row - 1]) is not None:
            each_row[row:, columns[left]] -= 1
    return list(used), each_row


def penalized(
    logits: mx.array, settings: Sampling, reply: Sequence[int], uses: Mapping[int, int], drafted: Sequence[int]
) -> mx.array:
    """`uses` counts the tokens of the `reply`."""
    penalty, window = settings.repetition_penalty, settings.repetition_window
    if not uses or window == 0 or (penalty == 1 and not settings.presence_penalty and not settings.frequency_penalty):
        return logits
    used, each_row = _counts(reply, uses, drafted, window)
    ids, counts = mx.array(used, mx.uint32), mx.array(each_row)
    logits, places = logits.astype(mx.float32), mx.broadcast_to(ids, counts.shape)
    before = mx.take_along_axis(logits, places, axis=1)
    lowered = mx.where(before > 0, before / penalty, before * penalty)
    lowered = lowered - settings.presence_penalty - settings.frequency_penalty * counts
    return mx.put_along_axis(logits, places, mx.where(counts > 0, lowered, before), axis=1)


def biased(logits: mx.array, bias: Mapping[int, float] | None) -> mx.array:
    if not bias:
        return logits
    return logits + mx.zeros(logits.shape[1]).at[mx.array(list(bias))].add(mx.array(list(bias.values())))
