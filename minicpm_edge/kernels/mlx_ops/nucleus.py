"""Top-p sampling without sorting the vocabulary.

Take the best token after adding the noise. If the likelier tokens already add up to p, it is outside the nucleus, and
so is every less likely token. Then try again among the likelier ones, with the same noise. The result is the same as
with sorting.
"""

import math

import mlx.core as mx

from minicpm_edge.kernels.interface import integers

# The share of rows that may need another wait on the host.
_UNRESOLVED = 2e-3
_MAX_TRIES = 10


def tries_for(top_p: float) -> int:
    """After R tries, about (-ln p)^R / R! of rows are unresolved."""
    enough = (r for r in range(1, _MAX_TRIES) if (-math.log(top_p)) ** r / math.factorial(r) < _UNRESOLVED)
    return next(enough, _MAX_TRIES)


@mx.compile
def try_nucleus(scores: mx.array, perturbed: mx.array, top_p: mx.array, tries: int) -> list[mx.array]:
    """Each row's token, whether it is still outside the nucleus, and the noisy scores for further tries."""
    probabilities = mx.softmax(scores, axis=-1)
    for _ in range(tries):
        tokens = mx.argmax(perturbed, axis=-1, keepdims=True)
        above = scores > mx.take_along_axis(scores, tokens, axis=-1)
        outside = mx.where(above, probabilities, 0.0).sum(axis=-1, keepdims=True) >= top_p
        perturbed = mx.where(outside & ~above, -mx.inf, perturbed)
    return [tokens[:, 0], outside[:, 0], perturbed]


def finish_nucleus(scores: mx.array, perturbed: mx.array, top_p: float) -> int:
    """The token of one [1, vocab] row, however many tries it takes."""
    while True:
        token, outside, perturbed = try_nucleus(scores, perturbed, mx.array(top_p), tries_for(top_p))
        if not outside.item():
            return integers(token)[0]
