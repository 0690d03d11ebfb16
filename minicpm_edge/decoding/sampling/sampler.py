"""The target's own choice of token at each row of a pass. All of it is float32."""

from collections import Counter
from collections.abc import Iterable, Sequence

import mlx.core as mx

from minicpm_edge.decoding.sampling.guide import GrammarState, Guide
from minicpm_edge.decoding.sampling.noise import Noise
from minicpm_edge.decoding.sampling.penalties import biased, penalized
from minicpm_edge.kernels.interface import Choice, Kernels
from minicpm_edge.options import Sampling


@mx.compile
def _masked(logits: mx.array, masks: mx.array) -> mx.array:
    bits = masks[:, :, None] & mx.array([1 << bit for bit in range(8)], mx.uint8)
    return mx.where(bits.reshape(masks.shape[0], -1)[:, : logits.shape[1]] > 0, logits, -mx.inf)


class Sampler:
    """Coupled sampling: the token is argmax(filtered logits / T + noise), whatever was drafted."""

    def __init__(
        self,
        kernels: Kernels,
        settings: Sampling,
        seed: int,
        vocab_size: int,
        reply: Iterable[int] = (),
        rejection: bool = False,
    ) -> None:
        self.kernels, self.settings, self.seed = kernels, settings, seed
        self._rejection = rejection
        self.noise = Noise(kernels, seed, vocab_size)
        self.forced: list[int] = []  # the next tokens, whatever the model would choose
        self.guide: Guide | None = None
        self._reply = list(reply)
        self._uses = Counter(self._reply)

    @property
    def rejection(self) -> bool:
        return self._rejection and not self.settings.greedy  # Without noise, the two rules are the same.

    @property
    def step_by_step(self) -> bool:
        """Whether the next token must be chosen in a plain step."""
        return bool(self.forced or (self.guide and self.guide.healing))

    @property
    def grammar_state(self) -> GrammarState | None:
        return self.guide.state if self.guide and not self.step_by_step else None

    def steer(self, settings: Sampling, guide: Guide | None, forced: list[int]) -> None:
        self.settings, self.guide, self.forced = settings, guide, forced

    def note(self, token: int) -> None:
        """This token is now part of the reply."""
        self._reply.append(token)
        self._uses[token] += 1
        if self.guide:
            self.guide.follow(token)

    def choose(self, logits: mx.array, position: int, drafted: Sequence[int] = ()) -> Choice:
        """Row 0 chooses the token at `position`, and each further row comes after one more of `drafted`."""
        if self.forced:
            return Choice(mx.array(self.forced[:1], mx.uint32))
        logits = self.processed(logits, drafted)
        if self.settings.greedy:
            return Choice(self.kernels.argmax(logits))
        return self.kernels.sample(logits, self.noise.rows(position, 1 + len(drafted)), self.settings)

    def processed(self, logits: mx.array, drafted: Sequence[int] = ()) -> mx.array:
        """The logits after the penalties, the biases and a grammar's masks."""
        logits = biased(penalized(logits, self.settings, self._reply, self._uses, drafted), self.settings.logit_bias)
        masks = self.guide.masks(drafted) if self.guide else None
        return logits if masks is None else _masked(logits, mx.array(masks))
