"""Proposals under a grammar: the tokens that it forces, joined by predicted whitespace and by prompt lookup."""

from minicpm_edge.decoding.drafting.prompt_lookup import PromptLookup
from minicpm_edge.decoding.drafting.whitespace import WhitespacePredictor
from minicpm_edge.decoding.proposal import CERTAIN, MAX_PROPOSAL, NOTHING, Proposal, sigmoid
from minicpm_edge.decoding.sampling.guide import GrammarState

# The device is idle while the host walks the grammar, so the walk stops once the path is this unlikely.
_LEAST_SURVIVAL = 0.25
# A lookup token with these log odds is taken without asking the whitespace predictor, which needs a costly mask.
_SURE_LOOKUP = 2.0
# Values are often copied from the prompt. So a match of one token is enough here, and gets at least these log odds.
_LIFTED_VALUE = 0.5


def jump_forward(start: GrammarState, lookup: PromptLookup, whitespace: WhitespacePredictor) -> Proposal:
    """Each token is the one that the grammar forces, or else the likelier of the usual whitespace and the lookup's
    token.
    """
    found = lookup.propose(any_match=not start.after_layout)
    tokens, confidences, survival = list[int](), list[float](), 1.0
    state: GrammarState | None = start
    while state and len(tokens) < MAX_PROPOSAL and survival > _LEAST_SURVIVAL:
        at, options = len(tokens), []
        if state.forced:
            options.append((CERTAIN, state.forced[0]))
        elif at < len(found.tokens) and found.tokens[:at] == tokens and state.after(found.tokens[at]):
            options.append((max(found.confidences[at], _LIFTED_VALUE), found.tokens[at]))
        if not options or options[0][0] <= _SURE_LOOKUP:
            options += whitespace.predict(state, lookup)
        if not options:
            break
        confidence, token = max(options)
        tokens.append(token)
        confidences.append(confidence)
        survival *= sigmoid(confidence)
        state = state.after(token)
    # After whitespace or punctuation there is usually something to propose next, so the proposal names its source even
    # if it is empty.
    return Proposal("grammar", tokens, confidences) if tokens or start.after_layout else NOTHING
