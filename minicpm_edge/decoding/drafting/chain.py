"""The draft as trained: one chain, chosen left to right over the whole vocabulary."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.planning.guesses import Guesses, chain_parents
from minicpm_edge.decoding.sampling.noise import gumbel, random_key
from minicpm_edge.decoding.sampling.nucleus import integers
from minicpm_edge.decoding.sampling.sampler import GuessRows, Sampler


@dataclass(frozen=True)
class Chain:
    """It stays on the device, and can be verified without being read."""

    tokens: mx.array  # [1 + block], the anchor first
    logits: mx.array  # [block, vocab], after the Markov head
    confidence: mx.array  # [block] logits
    probabilities: mx.array | None  # [block, vocab], for rejection sampling

    def unread(self) -> Guesses:
        return Guesses("chain", parents=chain_parents(self.confidence.size))

    def read(self) -> Guesses:
        mx.eval(self.tokens, self.confidence)
        confidence = np.clip(np.nan_to_num(np.asarray(self.confidence)), -8, 8)
        evidence = np.stack([np.ones_like(confidence), confidence], axis=1)
        return Guesses("chain", integers(self.tokens)[1:], chain_parents(confidence.size), evidence)

    def first(self, count: int) -> GuessRows:
        probabilities = self.probabilities[:count] if count and self.probabilities is not None else None
        return GuessRows(self.tokens[: count + 1], chain_parents(count + 1), probabilities)


def start_chain(context: Context, anchor: int, sampler: Sampler, rejection: bool) -> Chain:
    draft, settings, position = context.draft, sampler.settings, context.length + 1
    assert draft
    hidden = context.draft_block(anchor)
    base = draft.lm_head(hidden)
    noise = None
    if rejection:
        # Its proof needs draws that are fresh in each round, and apart from the target's.
        noise = gumbel(random_key(sampler.seed, "draft", position), *base.shape)
    elif not settings.greedy:
        noise = sampler.noise.rows(position, base.shape[0])
    tokens, previous, rows = [mx.array([anchor], mx.uint32)], [], []
    for row in range(base.shape[0]):
        previous.append(draft.markov_w1.rows(tokens[-1]))
        rows.append(base[row : row + 1].astype(mx.float32) + draft.markov_w2(previous[-1]))
        scores = rows[-1] if noise is None else rows[-1] / settings.temperature + noise[row]
        tokens.append(mx.argmax(scores, axis=-1))
    logits = mx.concatenate(rows)
    chain = Chain(
        mx.concatenate(tokens),
        logits,
        draft.confidence(hidden, mx.stack(previous))[:, 0],
        mx.softmax(logits / settings.temperature, axis=-1) if rejection else None,
    )
    mx.async_eval(chain.tokens, chain.confidence)
    return chain
