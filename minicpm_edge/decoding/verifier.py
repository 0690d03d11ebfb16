"""The target checks the rows of all sequences in one pass, and the host waits for it once. Nothing is changed."""

import math
from typing import Any, NamedTuple, cast

import mlx.core as mx

from minicpm_edge.decoding.passes import Feed, run_target
from minicpm_edge.decoding.proposal import NOTHING, Proposal
from minicpm_edge.decoding.sampling.rejection import accept_or_redraw
from minicpm_edge.decoding.sequence import Sequence, Verdict
from minicpm_edge.errors import Error, ModelError
from minicpm_edge.kernels.interface import Choice, integers


class Rows(NamedTuple):
    """A sequence's rows in a pass: `fed` of its pending tokens, then the first `verified` of a proposal."""

    fed: int = 1
    proposal: Proposal = NOTHING
    verified: int = 0

    @property
    def drafted(self) -> list[int]:
        return list(self.proposal.tokens[: self.verified])


def start_pass(batch: dict[Sequence, Rows]) -> "TargetPass":
    feeds = []
    for sequence, rows in batch.items():
        tokens = mx.array(sequence.pending[: rows.fed] + rows.drafted, mx.uint32)
        reaches_the_end = rows.fed == len(sequence.pending) and sequence.writer.tokens_left > 0
        feeds.append(Feed(sequence.context, tokens, wanted=1 + rows.verified if reaches_the_end else 0))
    return TargetPass(batch, feeds)


class TargetPass:
    """A pass that the device is running. Its tokens are chosen later, so a grammar's masks are found meanwhile."""

    def __init__(self, batch: dict[Sequence, Rows], feeds: list[Feed]) -> None:
        self._batch = batch
        self._fed = {sequence: feed.tokens for sequence, feed in zip(batch, feeds, strict=True)}
        self._starts = {s: s.context.length + feed.skip for s, feed in zip(batch, feeds, strict=True)}
        self._outputs = dict(zip(batch, run_target(feeds), strict=True))
        mx.async_eval([self._last_work(sequence) for sequence in batch])

    def continues(self, sequence: Sequence) -> bool:
        """Of a pass that ran ahead: whether it ran on the token that has since become the anchor."""
        return self._starts.get(sequence) == sequence.context.length and integers(self._fed[sequence]) == [
            sequence.anchor
        ]

    def finish(self, sequences: list[Sequence], run_ahead: bool) -> tuple[dict[Sequence, Verdict], "TargetPass | None"]:
        """With `run_ahead`, the next plain step starts first, on tokens that the host has not read yet."""
        logits = {s: output.logits for s in sequences if (output := self._outputs[s]).logits is not None}
        choices = {sequence: self._choose(sequence, own) for sequence, own in logits.items()}
        peaks = {sequence: sequence.sampler.kernels.peaks(own) for sequence, own in logits.items()}
        awaited: list[Any] = [list(peaks.values()), [choice.arrays for choice in choices.values()]]
        awaited += [self._last_work(sequence) for sequence in sequences if sequence not in logits]
        following = None
        if run_ahead:
            mx.async_eval(awaited)
            feeds = [Feed(s.context, choice.tokens, wanted=1, skip=1) for s, choice in choices.items()]
            following = TargetPass(dict.fromkeys(choices, Rows()), feeds)
        mx.eval(awaited)
        verdicts = {}
        for sequence in sequences:
            verdict = Verdict(self._outputs[sequence], self._batch[sequence].fed, [])
            try:
                tokens = self._accept(sequence, choices[sequence], peaks[sequence]) if sequence in choices else []
                verdicts[sequence] = verdict._replace(tokens=tokens)
            except Error as error:
                verdicts[sequence] = verdict._replace(error=error)
        return verdicts, following

    def _last_work(self, sequence: Sequence) -> list[mx.array]:
        logits = self._outputs[sequence].logits
        return sequence.context.buffers if logits is None else [logits]

    def _choose(self, sequence: Sequence, logits: mx.array) -> Choice:
        """The target's own token after each row."""
        rows = self._batch[sequence]
        position = self._starts[sequence] + rows.fed
        if rows.verified and rows.proposal.probabilities is not None:
            return accept_or_redraw(sequence.sampler, logits, position, rows.drafted, rows.proposal.probabilities)
        return sequence.sampler.choose(logits, position, rows.drafted)

    def _accept(self, sequence: Sequence, choice: Choice, peaks: mx.array) -> list[int]:
        """The draft tokens for as long as the target chose the same, and then its correction or its bonus token."""
        tokens, drafted = [], self._batch[sequence].drafted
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
