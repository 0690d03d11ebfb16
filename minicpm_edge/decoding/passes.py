"""One pass of a model over several contexts. Nothing is padded, and nothing is copied when one joins or leaves."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx

from minicpm_edge.decoding.context import Context, SegmentOutput, project_aux_states
from minicpm_edge.kernels.interface import Segment


class Feed(NamedTuple):
    """What one context gives a pass of the target."""

    context: Context
    tokens: mx.array  # [rows], perhaps not computed yet
    wanted: int  # how many of the last rows need logits
    skip: int = 0  # the rows of an earlier pass that is still running, which these follow


def _shares(whole: mx.array | None, sizes: list[int]) -> list[mx.array | None]:
    if whole is None or len(sizes) == 1:
        return [whole] * len(sizes)
    return [whole[end - size : end] if size else None for size, end in zip(sizes, accumulate(sizes), strict=True)]


def run_target(feeds: Sequence[Feed]) -> list[SegmentOutput]:
    """Runs the target over the feeds' tokens. They join a context only when its `keep` is called."""
    target, draft = feeds[0].context.target, feeds[0].context.draft
    segments = []
    for context, tokens, wanted, skip in feeds:
        context.reserve(context.length + skip + tokens.size)
        segments.append(Segment(context.caches[0], context.length + skip, tokens.size, wanted, runs_ahead=bool(skip)))
    aux_layers = draft.config.target_layer_ids if draft and any(feed.context.drafting for feed in feeds) else ()
    output = target(mx.concatenate([feed.tokens for feed in feeds]), segments, aux_layers)
    logits = _shares(None if output.hidden is None else target.logits(output.hidden), [s.wanted for s in segments])
    aux_states = _shares(output.aux_states, [segment.rows for segment in segments])
    return [
        SegmentOutput(own_logits, own_aux_states if feed.context.drafting else None)
        for feed, own_logits, own_aux_states in zip(feeds, logits, aux_states, strict=True)
    ]


def draft_segments(contexts: Sequence[Context], windows: Sequence[int | None]) -> list[Segment]:
    """Brings the draft's caches up to date, and says where each block goes. A window limits how far back it sees."""
    draft = contexts[0].draft
    assert draft
    size = draft.config.block_size
    project_aux_states(contexts)
    for context in contexts:
        context.reserve(context.length + size)
    return [
        Segment(context.caches[1], context.length, size, first=max(0, context.length - window) if window else 0)
        for context, window in zip(contexts, windows, strict=True)
    ]
