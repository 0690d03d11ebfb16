"""Speculative decoding of one sequence, with nothing added for speed. The real loop must match it, round for round."""

from collections.abc import Iterator

import mlx.core as mx

from minicpm_edge.decoding.sampling.noise import Noise
from minicpm_edge.kernels.interface import Segment, integers
from minicpm_edge.models.cache import KVCache
from minicpm_edge.models.draft import Draft
from minicpm_edge.models.target import Target


def decode(
    target: Target, draft: Draft, prompt: list[int], max_tokens: int, temperature: float = 0, seed: int = 0
) -> Iterator[list[int]]:
    """Yields the tokens of each round. The caller stops at an end token, and cuts the last round to `max_tokens`."""
    block, noise = draft.config.block_size, Noise(target.kernels, seed, target.config.vocab_size)
    capacity = len(prompt) + max_tokens + block
    target_cache, draft_cache = (KVCache(model.config, target.cache_dtype, capacity) for model in (target, draft))

    def choose(logits: mx.array, position: int) -> list[int]:
        """One token for each row. Both models add the same noise at a position, so their samples often agree."""
        if temperature:
            logits = logits.astype(mx.float32) / temperature + noise.rows(position, len(logits))
        return integers(mx.argmax(logits, axis=-1))

    def propose(anchor: int, length: int) -> list[int]:
        """One pass of the draft gives a row for each position. The Markov head adjusts it for the token before."""
        hidden, tokens = draft([anchor], [Segment(draft_cache, start=length, rows=block)]), [anchor]
        for logits in draft.heads.lm_head(hidden).astype(mx.float32):
            markov = draft.heads.markov_w2(draft.heads.markov_w1.rows(mx.array(tokens[-1:])))
            tokens += choose(logits + markov, position=length + len(tokens))
        return tokens[1:]

    length, pending = 0, prompt  # The caches hold `length` tokens. The target has not processed the pending ones yet.
    while length + len(pending) < len(prompt) + max_tokens:
        # Propose. The first pass only reads the prompt. After it, one token is pending: the anchor.
        drafted = propose(pending[0], length) if length else []

        # Verify. One pass gives the target's own next token after the anchor, and after each draft token.
        rows = Segment(target_cache, start=length, rows=len(pending) + len(drafted), wanted=1 + len(drafted))
        hidden, aux_states = target(mx.array(pending + drafted), [rows], draft.config.target_layer_ids)
        assert hidden is not None and aux_states is not None
        chosen = choose(target.logits(hidden), position=length + len(pending))

        # Accept draft tokens for as long as the target chose the same.
        accepted = 0
        while accepted < len(drafted) and drafted[accepted] == chosen[accepted]:
            accepted += 1

        # Commit. Rejected rows stay in the cache, past `length`, until the next round writes over them.
        kept = len(pending) + accepted
        draft.project(aux_states[:kept], [Segment(draft_cache, start=length, rows=kept)])
        length, pending = length + kept, [chosen[accepted]]
        yield chosen[: accepted + 1]
