"""A sequence outside any request, for asking things of the models and the loop directly."""

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.planning.values import Decision, Speculation
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.options import Schedule


class EndlessWriter:
    @property
    def tokens_left(self) -> int:
        return 10_000

    def write(self, verdict: Verdict) -> int:
        return len(verdict.tokens)

    def steer(self, sampler: Sampler) -> None:
        pass

    def record(self, decision: Decision, tokens: list[int], seconds: float) -> None:
        pass


def decoding_from(context: Context, anchor: int, sampler: Sampler, schedule: Schedule = "auto") -> Sequence:
    return Sequence(context, [anchor], sampler, EndlessWriter(), Speculation(), schedule, has_written=True)
