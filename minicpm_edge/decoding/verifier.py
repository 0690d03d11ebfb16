"""The target checks a block in one pass, and the host waits for it once."""

from dataclasses import dataclass

import mlx.core as mx

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.sampling.nucleus import integers
from minicpm_edge.decoding.sampling.rejection import accept_or_redraw
from minicpm_edge.decoding.sampling.sampler import Choice, GuessRows, Sampler
from minicpm_edge.models.target import TargetOutput


@dataclass(frozen=True)
class _InFlight:
    parents: tuple[int, ...]
    run: TargetOutput
    choice: Choice
    report: mx.array  # each row's token, then each row's choice, then any flags: one array for one wait


class Verifier:
    def __init__(self, context: Context, sampler: Sampler) -> None:
        self._context, self._sampler = context, sampler
        self._ahead: _InFlight | None = None

    @property
    def running_ahead(self) -> bool:
        """Whether the next round has already started, as a plain step."""
        return self._ahead is not None

    def verify(self, block: GuessRows, run_ahead: bool) -> list[int]:
        """The accepted guesses and the target's next token. The context keeps the rows that led to them."""
        flight = self._ahead or self._launch(block, skip=0)
        self._ahead = self._launch(GuessRows(flight.choice.tokens), skip=1) if run_ahead else None
        count = len(flight.parents)
        report = integers(flight.report)
        held, chosen, unresolved = report[:count], report[count : 2 * count], report[2 * count :]
        children = {(parent, held[row]): row for row, parent in enumerate(flight.parents)}
        rows: list[int] = []
        row: int | None = 0
        while row is not None:
            if flight.choice.resolve and unresolved[row]:
                chosen[row] = flight.choice.resolve(row)
                self._ahead = None  # It ran on the token that has just been replaced.
            rows.append(row)
            row = children.get((row, chosen[row]))
        self._context.keep(flight.run, [held[row] for row in rows], rows)
        tokens = [chosen[row] for row in rows]
        self._sampler.note(tokens)
        return tokens

    def _launch(self, block: GuessRows, skip: int) -> _InFlight:
        context = self._context
        run = context.run(block.tokens, block.parents, skip)
        logits, position = context.target.logits(run.hidden), context.length + skip + 1
        if block.draft_probabilities is None:
            choice = self._sampler.choose(logits, position, block)
        else:
            choice = accept_or_redraw(self._sampler, logits, position, block)
        flags = [] if choice.unresolved is None else [choice.unresolved]
        report = mx.concatenate([block.tokens, choice.tokens, *flags])
        mx.async_eval(report)
        return _InFlight(block.parents, run, choice, report)


def first_token(logits: mx.array, position: int, sampler: Sampler) -> int:
    """The token after a prefill, which belongs to no round."""
    choice = sampler.choose(logits, position, None)
    mx.eval(choice.tokens, choice.unresolved)
    unresolved = choice.unresolved is not None and choice.unresolved.item()
    token = choice.resolve(0) if choice.resolve and unresolved else integers(choice.tokens)[0]
    sampler.note([token])
    return token
