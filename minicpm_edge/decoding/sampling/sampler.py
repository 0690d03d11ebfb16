"""The target's own choice of token at each row of a pass. All of it is float32."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from minicpm_edge.decoding.sampling.guide import GrammarState, Guide
from minicpm_edge.decoding.sampling.largest import largest
from minicpm_edge.decoding.sampling.noise import Noise
from minicpm_edge.decoding.sampling.nucleus import finish_nucleus, integers, tries_for, try_nucleus
from minicpm_edge.decoding.sampling.penalties import biased, penalized
from minicpm_edge.models.attention import ancestry, is_chain
from minicpm_edge.options import Sampling


@dataclass(frozen=True)
class GuessRows:
    """One request's rows in a round: the anchor, then the guesses."""

    tokens: mx.array  # [rows], perhaps not computed yet
    parents: tuple[int, ...] = (-1,)
    guessed: Sequence[int] = ()  # the tokens after the anchor, where the host has read them
    draft_probabilities: mx.array | None = None  # [rows - 1, vocab], for rejection sampling


@dataclass(frozen=True)
class Choice:
    tokens: mx.array  # [rows]
    unresolved: mx.array | None = None  # [rows]: where top-p needs more tries,
    resolve: Callable[[int], int] | None = None  # and how to make them for one row

    @property
    def arrays(self) -> list[mx.array]:
        return [self.tokens] + ([] if self.unresolved is None else [self.unresolved])

    def token(self, row: int) -> int:
        if self.resolve and self.unresolved is not None and integers(self.unresolved)[row]:
            return self.resolve(row)
        return integers(self.tokens)[row]


@mx.compile
def _masked(logits: mx.array, masks: mx.array) -> mx.array:
    bits = masks[:, :, None] & mx.array([1 << bit for bit in range(8)], mx.uint8)
    return mx.where(bits.reshape(masks.shape[0], -1)[:, : logits.shape[1]] > 0, logits, -mx.inf)


class Sampler:
    """The coupled rule: the token is argmax(filtered logits / T + noise), whatever was drafted."""

    def __init__(
        self, settings: Sampling, seed: int, vocab_size: int, reply: Iterable[int] = (), rejection: bool = False
    ) -> None:
        self.settings, self.seed = settings, seed
        self.rejection = rejection and not settings.greedy  # With no noise the two rules are one.
        self.noise = Noise(seed, vocab_size)
        self.dictated: list[int] = []  # the next tokens, whatever the model would choose
        self.guide: Guide | None = None
        self._uses = Counter(reply)

    @property
    def step_by_step(self) -> bool:
        """Whether the next token must be chosen in a plain step."""
        return bool(self.dictated or (self.guide and self.guide.healing))

    @property
    def grammar_state(self) -> GrammarState | None:
        return self.guide.state if self.guide and not self.step_by_step else None

    def note(self, tokens: Sequence[int]) -> None:
        """These tokens are now part of the reply."""
        self._uses.update(tokens)

    def forget(self, tokens: Sequence[int]) -> None:
        self._uses -= Counter(tokens)

    def choose(self, logits: mx.array, position: int, block: GuessRows | None) -> Choice:
        """`position` is that of the token that row 0 chooses. A prompt's last row has no block."""
        if self.dictated:
            return Choice(mx.array(self.dictated[:1], mx.uint32))
        if self.settings.greedy:
            return Choice(mx.argmax(self.penalized(logits, block), axis=-1))
        scores, top_p = self.scores(logits, block), self.settings.top_p
        perturbed = self.above_min_p(scores) + self._noise_for(position, block)
        if top_p == 1:
            return Choice(mx.argmax(perturbed, axis=-1))
        tokens, outside, _ = try_nucleus(scores, perturbed, mx.array(top_p), tries_for(top_p))
        return Choice(tokens, outside, lambda row: finish_nucleus(scores[row][None], perturbed[row][None], top_p))

    def scores(self, logits: mx.array, block: GuessRows | None) -> mx.array:
        """Logits after the penalties, the mask, the temperature and top-k."""
        scores = self.penalized(logits, block).astype(mx.float32)
        if self.settings.temperature != 1:
            scores = scores / self.settings.temperature
        if 0 < self.settings.top_k < scores.shape[-1]:
            last = largest(scores, self.settings.top_k)[1].min(axis=-1, keepdims=True)
            scores = mx.where(scores >= last, scores, -mx.inf)
        return scores

    def above_min_p(self, scores: mx.array) -> mx.array:
        if not self.settings.min_p:
            return scores
        floor = scores.max(axis=-1, keepdims=True) + math.log(self.settings.min_p)
        return mx.where(scores >= floor, scores, -mx.inf)

    def penalized(self, logits: mx.array, block: GuessRows | None) -> mx.array:
        tokens, parents = (block.tokens, block.parents) if block else (None, ())
        logits = biased(penalized(logits, self.settings, self._uses, tokens, parents), self.settings.logit_bias)
        masks = self.guide.masks(parents or (-1,), block.guessed if block else ()) if self.guide else None
        return logits if masks is None else _masked(logits, mx.array(masks))

    def _noise_for(self, position: int, block: GuessRows | None) -> mx.array:
        if block is None or is_chain(block.parents):
            return self.noise.rows(position, len(block.parents) if block else 1)
        depths = [path.count(True) - 1 for path in ancestry(block.parents)]
        return self.noise.rows(position, max(depths) + 1)[mx.array(depths)]
