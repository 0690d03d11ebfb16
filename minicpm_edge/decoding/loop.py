"""The one decoding loop. Plain decoding is a round with nothing guessed."""

from collections.abc import Iterator
from time import perf_counter

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.proposer import Proposer
from minicpm_edge.decoding.planning.costs import Costs
from minicpm_edge.decoding.planning.guesses import GuessSource
from minicpm_edge.decoding.planning.scheduler import FixedPolicy, Policy, Round, Scheduler
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.decoding.verifier import Verifier
from minicpm_edge.options import Acceptance, Sampling, Schedule

_MAX_SCHEDULERS = 16


def play_rounds(
    context: Context, anchor: int, tokens_left: int, proposer: Proposer, scheduler: Policy, verifier: Verifier
) -> Iterator[Round]:
    """Rounds, until they hold `tokens_left` tokens or more. The caller may stop anywhere, and rewind the context."""

    def start_next(tokens: list[int]) -> None:
        source = scheduler.choose(proposer.follow(tokens), context.length, tokens_left)
        proposer.start("plain" if verifier.running_ahead else source)

    began = perf_counter()
    start_next([anchor])
    while tokens_left > 0:
        length, ran_ahead = context.length, verifier.running_ahead
        proposal = proposer.propose()
        plan = scheduler.plan(proposal.guesses, length, tokens_left)
        planned = perf_counter()
        tokens = verifier.verify(proposal.take(plan), plan.run_ahead)
        ended = perf_counter()
        # The first of the steps that run ahead does some of the last one's work.
        played = Round(plan, length, tokens, planned - began, ended - planned if ran_ahead == plan.run_ahead else None)
        scheduler.observe(played)
        began, tokens_left = ended, tokens_left - len(tokens)
        if tokens_left > 0:
            start_next(tokens)  # The draft runs while the caller turns these tokens into text.
        yield played


class Decoder:
    """Sets the loop up for each reply, and keeps what the schedulers learn for as long as the engine lives."""

    def __init__(self, tuning: Tuning | None = None) -> None:
        self._tuning = tuning or Tuning()
        self._costs = Costs()
        self._schedulers: dict[tuple[str, GuessSource], Scheduler] = {}

    def rounds(
        self,
        context: Context,
        anchor: int,
        tokens_left: int,
        sampler: Sampler,
        schedule: Schedule,
        acceptance: Acceptance,
    ) -> Iterator[Round]:
        # With no noise the two rules are one.
        rejection = acceptance == "rejection" and not sampler.settings.greedy
        source: GuessSource = (
            "plain" if not context.drafting else "chain" if rejection or schedule == "fixed" else "tree"
        )
        scheduled = schedule == "auto"
        scheduler = self.scheduler(sampler.settings, source) if scheduled else FixedPolicy(source)
        proposer = Proposer(context, sampler, self._tuning, scheduled, rejection)
        return play_rounds(context, anchor, tokens_left, proposer, scheduler, Verifier(context, sampler))

    def scheduler(self, settings: Sampling, source: GuessSource) -> Policy:
        key = (repr(settings), source)
        scheduler = self._schedulers.pop(key, None) or Scheduler(self._costs, source, self._tuning)
        self._schedulers[key] = scheduler
        if len(self._schedulers) > _MAX_SCHEDULERS:
            del self._schedulers[next(iter(self._schedulers))]
        scheduler.pacing.begin_reply()
        return scheduler
