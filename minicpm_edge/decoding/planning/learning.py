"""What the planner learns from a round: what it cost, and how good its proposals were."""

from itertools import accumulate, zip_longest
from operator import mul

from minicpm_edge.decoding.planning.costs import Costs, PassShape
from minicpm_edge.decoding.planning.selection import count_drafts
from minicpm_edge.decoding.planning.values import PRIOR_SURVIVAL, Decision, StepTiming

# How fast a sequence's expected survival follows its drafts, and how fast it returns to the prior while it has none.
_FOLLOWING, _RECOVERY = 0.2, 0.01


def learn_costs(costs: Costs, decisions: list[Decision], shape: PassShape, timing: StepTiming) -> None:
    rows, drafts = sum(1 + d.verified for d in decisions), count_drafts([d.offer for d in decisions])
    if drafts and timing.proposing is not None:
        costs.observe_draft(shape.length, drafts, timing.proposing)
    if drafts and timing.verifying is not None:
        costs.observe_pass(rows, shape, timing.verifying)
    elif timing.proposing is not None and timing.verifying is not None:
        costs.observe_pass(rows, shape, timing.seconds)


def learn_from_round(decision: Decision, tokens: list[int], costs: Costs, shape: PassShape) -> None:
    """Updates one sequence's speculation state, given the tokens that the target wrote for it."""
    offer = decision.offer
    speculation, proposal = offer.speculation, offer.proposal
    # A lookup that was not used can still be judged by what the target wrote.
    speculation.calibration.learn(offer.free, tokens)
    if not offer.has_draft_tokens:
        speculation.backoff.undrafted(len(tokens))
        recovered = map(max, speculation.survival, PRIOR_SURVIVAL)
        speculation.survival = _towards(speculation.survival, list(recovered), _RECOVERY)
        return
    speculation.calibration.learn(proposal, tokens)
    speculation.survival = _towards(speculation.survival, list(accumulate(decision.chances, mul)), _FOLLOWING)
    if shape.sequences == 1:
        cost = costs.round(1 + decision.verified, shape, drafts=1)
        speculation.backoff.drafted(len(tokens), cost, promising=proposal.tokens[0] == tokens[0])
        if costs.plain_step_is_stale:
            speculation.backoff.pause_briefly()


def _towards(old: list[float], new: list[float], share: float) -> list[float]:
    return [own + share * (other - own) for own, other in zip_longest(old, new[: len(old)], fillvalue=0.0)]
