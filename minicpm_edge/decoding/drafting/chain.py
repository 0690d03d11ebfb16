"""Drafts tokens exactly as the draft was trained to: each is chosen from the whole vocabulary, left to right."""

from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from minicpm_edge.decoding.proposal import Proposal, bounded
from minicpm_edge.decoding.sampling.noise import random_key
from minicpm_edge.decoding.sequence import Sequence
from minicpm_edge.kernels.interface import integers
from minicpm_edge.models.draft import Draft


@dataclass(frozen=True)
class Chain:
    tokens: mx.array  # [block]
    logits: mx.array  # [block, vocab], after the Markov head
    confidence: mx.array  # [block] logits
    probabilities: mx.array | None  # [block, vocab], for rejection sampling

    def read(self) -> Proposal:
        mx.eval(self.tokens, self.confidence)
        confidences = map(bounded, cast(list[float], self.confidence.tolist()))
        return Proposal("draft", integers(self.tokens), list(confidences), self.probabilities)


def _noise(sequence: Sequence, shape: tuple[int, ...]) -> mx.array | None:
    """The noise to add to the draft's logits, already multiplied by the temperature."""
    sampler, position = sequence.sampler, sequence.context.length + 1
    if sampler.settings.greedy:
        return None
    temperature: float = sampler.settings.temperature
    if sampler.rejection:
        # Rejection sampling is exact only if the draft's noise is new in each round, and independent of the target's.
        return sampler.kernels.gumbel(random_key(sampler.seed, "draft", position), *shape) * temperature
    return sampler.noise.rows(position, shape[0]) * temperature


def _each(whole: mx.array, count: int) -> list[mx.array]:
    return list(mx.split(whole, count)) if count > 1 else [whole]


def start_chains(draft: Draft, hidden: mx.array, sequences: list[Sequence]) -> list[Chain]:
    """`hidden` is the draft's output for these sequences."""
    count, size, vocab_size = len(sequences), draft.config.block_size, draft.config.vocab_size
    base = mx.split(draft.heads.lm_head(hidden).astype(mx.float32).reshape(count, -1), size, axis=1)
    noises = [_noise(sequence, (size, vocab_size)) for sequence in sequences]
    noise = None
    if any(own is not None for own in noises):
        filled = [mx.zeros((size, vocab_size)) if own is None else own for own in noises]
        noise = mx.split(mx.concatenate(filled).reshape(count, -1), size, axis=1)
    tokens, previous, rows = [mx.array([s.anchor for s in sequences], mx.uint32)], [], []
    for row in range(size):
        previous.append(draft.heads.markov_w1.rows(tokens[-1]))
        rows.append(base[row] + draft.heads.markov_w2(previous[-1]))
        tokens.append(draft.kernels.argmax(rows[-1] if noise is None else rows[-1] + noise[row]))
    confidence = draft.confidence(hidden, mx.concatenate(previous, axis=1).reshape(count * size, 1, -1))
    wholes = (
        mx.stack(tokens[1:], axis=1).flatten(),
        mx.concatenate(rows, axis=1).reshape(count * size, -1),
        confidence.flatten(),
    )
    chains = []
    for sequence, own, logits, confident in zip(sequences, *(_each(w, count) for w in wholes), strict=True):
        sampler = sequence.sampler
        probabilities = mx.softmax(logits / sampler.settings.temperature, axis=-1) if sampler.rejection else None
        chains.append(Chain(own, logits, confident, probabilities))
    mx.async_eval([(chain.tokens, chain.confidence) for chain in chains])
    return chains
