"""The target checks the rows of all sequences in one pass, and the host waits for it once. No sequence is changed."""

import math
from typing import Any, NamedTuple, cast

import mlx.core as mx

from minicpm_edge.decoding.context import SegmentOutput
from minicpm_edge.decoding.passes import Feed, run_target
from minicpm_edge.decoding.planning.values import Plan
from minicpm_edge.decoding.sampling.rejection import accept_or_redraw
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.errors import Error, ModelError
from minicpm_edge.kernels.interface import Choice, integers


class _InFlight(NamedTuple):
    """One sequence's share of a pass that the device is running."""

    tokens: mx.array
    start: int  # the position of the first of them
    output: SegmentOutput


class Verifier:
    """While nobody speculates, it runs ahead: it starts the next pass on tokens that the host has not read yet."""

    def __init__(self) -> None:
        self._ahead: dict[Sequence, _InFlight] = {}
        self._others_wait = False

    @property
    def running_ahead(self) -> bool:
        return bool(self._ahead)

    def next_batch(self, running: list[Sequence]) -> list[Sequence]:
        """The sequences of the next pass. If that is already running, any others wait for the pass after it."""
        self._ahead = {s: self._ahead[s] for s in running if s in self._ahead and _continues(s, self._ahead[s])}
        batch = list(self._ahead) or running
        self._others_wait = len(batch) < len(running)
        return batch

    def verify(self, plan: Plan[Sequence]) -> dict[Sequence, Verdict]:
        current, self._ahead = self._ahead, {}
        if not current and (feeds := {s: _feed(s, plan) for s in [*plan.decisions, *plan.chunks]}):
            current = _launch(feeds, run_target([*feeds.values()]))
        # The device is running now, so a grammar's masks are computed in time that the host would spend waiting.
        logits = {s: share.output.logits for s, share in current.items() if share.output.logits is not None}
        choices = {sequence: _choose(sequence, plan, own) for sequence, own in logits.items()}
        peaks = {sequence: sequence.sampler.kernels.peaks(own) for sequence, own in logits.items()}
        awaited: list[Any] = [list(peaks.values()), [choice.arrays for choice in choices.values()]]
        awaited += [sequence.context.buffers for sequence in current if sequence not in logits]
        if self._may_run_ahead(plan):
            mx.async_eval(awaited)
            feeds = {s: Feed(s.context, choice.tokens, wanted=1, skip=1) for s, choice in choices.items()}
            self._ahead = _launch(feeds, run_target([*feeds.values()]))
        mx.eval(awaited)
        verdicts = {}
        for sequence, share in current.items():
            verdict, choice = Verdict(share.output, plan.fed(sequence), []), choices.get(sequence)
            try:
                tokens = _accept(sequence, plan.drafted(sequence), choice, peaks[sequence]) if choice else []
                verdicts[sequence] = verdict._replace(tokens=tokens)
            except Error as error:
                verdicts[sequence] = verdict._replace(error=error)
        return verdicts

    def stop(self) -> None:
        self._ahead = {}

    def _may_run_ahead(self, plan: Plan[Sequence]) -> bool:
        # A sequence whose tokens are being forced may want its draft again in the very next round.
        is_forced = any(sequence.sampler.step_by_step for sequence in plan.decisions)
        return plan.stays_plain and not is_forced and not self._others_wait


def _continues(sequence: Sequence, ahead: _InFlight) -> bool:
    """Whether the pass that ran ahead ran on the token that has since become the sequence's anchor."""
    return sequence.decoding and ahead.start == sequence.context.length and integers(ahead.tokens) == [sequence.anchor]


def _feed(sequence: Sequence, plan: Plan[Sequence]) -> Feed:
    fed, drafted = plan.fed(sequence), plan.drafted(sequence)
    needs_logits = fed == len(sequence.pending) and sequence.writer.tokens_left > 0
    tokens = mx.array(sequence.pending[:fed] + drafted, mx.uint32)
    return Feed(sequence.context, tokens, wanted=1 + len(drafted) if needs_logits else 0)


def _launch(feeds: dict[Sequence, Feed], outputs: list[SegmentOutput]) -> dict[Sequence, _InFlight]:
    shares = {
        sequence: _InFlight(feed.tokens, sequence.context.length + feed.skip, output)
        for (sequence, feed), output in zip(feeds.items(), outputs, strict=True)
    }
    mx.async_eval([s.context.buffers if own.output.logits is None else own.output.logits for s, own in shares.items()])
    return shares


def _choose(sequence: Sequence, plan: Plan[Sequence], logits: mx.array) -> Choice:
    """The target's own token after each row."""
    position, drafted = sequence.context.length + plan.fed(sequence), plan.drafted(sequence)
    if drafted and (probabilities := plan.decisions[sequence].offer.proposal.probabilities) is not None:
        return accept_or_redraw(sequence.sampler, logits, position, drafted, probabilities)
    return sequence.sampler.choose(logits, position, drafted)


def _accept(sequence: Sequence, drafted: list[int], choice: Choice, peaks: mx.array) -> list[int]:
    """The draft tokens for as long as the target chose the same, and then its correction or its bonus token."""
    tokens = []
    for row, (peak,) in enumerate(cast(list[list[float]], peaks.tolist())):
        if not math.isfinite(peak):
            raise ModelError(
                "Its logits are not finite: its weights are damaged, or its values overflow 16 bits. "
                'Try `precision="float32"`, or download it again.'
            )
        tokens.append(choice.token(row))
        if tokens[-1:] != drafted[row : row + 1] or tokens[-1] in sequence.end_ids:
            break
    if guide := sequence.sampler.guide:
        guide.check(tokens)
    return tokens
