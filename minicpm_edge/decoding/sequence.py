"""One request as the loop sees it: its tokens, its caches and its speculation state."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from minicpm_edge.decoding.context import Context, SegmentOutput
from minicpm_edge.decoding.drafting.prompt_lookup import PromptLookup
from minicpm_edge.decoding.drafting.whitespace import WhitespacePredictor
from minicpm_edge.decoding.planning.chunked_prefill import Prefilling
from minicpm_edge.decoding.planning.values import Decision, Speculation
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.errors import Error
from minicpm_edge.options import Schedule


class Verdict(NamedTuple):
    """What a pass found for one sequence."""

    output: SegmentOutput
    fed: int  # how many of its pending tokens the pass took
    tokens: list[int]  # the accepted draft tokens, then the target's own. Empty for a prefill that is not over.
    error: Error | None = None


class Writer(Protocol):
    """Turns tokens into a reply. Only the writer knows where the reply ends."""

    @property
    def tokens_left(self) -> int: ...

    def write(self, verdict: Verdict) -> int:
        """Take the tokens one at a time, and return how many of them belong to the reply."""

    def steer(self, sampler: Sampler) -> None:
        """Tell the sampler how to choose the next token, which changes when the reasoning ends."""

    def record(self, decision: Decision, tokens: list[int], seconds: float) -> None:
        """Count a finished round in the reply's statistics and its trace."""


@dataclass(eq=False)
class Sequence:
    """Its tokens are those of `context`, which the models have processed, and then the `pending` ones.

    It prefills until only its newest token is pending. That token, the anchor, is the first row of each round.
    """

    context: Context
    pending: list[int]
    sampler: Sampler
    writer: Writer
    speculation: Speculation
    schedule: Schedule = "auto"
    end_ids: Set[int] = frozenset()
    lookup: PromptLookup | None = None
    whitespace: WhitespacePredictor | None = None
    has_written: bool = False
    error: Exception | None = None

    @property
    def prefill_left(self) -> int:
        return len(self.pending) - 1 if self.has_written else len(self.pending)

    @property
    def prefilling(self) -> Prefilling:
        length = self.context.length
        return Prefilling(self.prefill_left, length, self.sampler.kernels.largest_chunk(length))

    @property
    def decoding(self) -> bool:
        return not self.prefill_left and self.writer.tokens_left > 0 and not self.error

    @property
    def anchor(self) -> int:
        return self.pending[-1]

    def commit(self, verdict: Verdict) -> None:
        """Advances by the tokens that the writer keeps. A failure here ends only this sequence."""
        try:
            if verdict.error:
                raise verdict.error
            if verdict.tokens:
                self._extend(verdict.tokens[: self.writer.write(verdict)])
            # The rows of rejected tokens stay in the cache, past its length, until they are written over.
            processed = len(self.pending) - 1 if verdict.tokens else verdict.fed
            self.context.keep(verdict.output, self.pending[:processed])
            del self.pending[:processed]
            self.writer.steer(self.sampler)
        except Exception as error:
            self.error = error

    def restore(self, count: int, caches: list[np.ndarray]) -> None:
        """Advances by the next `count` pending tokens without a pass, given their rows from the prompt cache."""
        self.context.append(self.pending[:count], caches)
        del self.pending[:count]

    def _extend(self, tokens: list[int]) -> None:
        self.has_written = True
        self.pending += tokens
        if self.lookup:
            self.lookup.extend(tokens)
        for token in tokens:
            if self.whitespace and (state := self.sampler.grammar_state):
                self.whitespace.note(state, token)
            self.sampler.note(token)
