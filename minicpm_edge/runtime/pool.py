"""The contexts that stay in memory after their requests, under one budget.

They are matched on token ids, never on text.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from minicpm_edge.decoding.context import Context
from minicpm_edge.models.cache import STEP, capacity_for, token_bytes
from minicpm_edge.models.draft import Draft
from minicpm_edge.models.target import Target
from minicpm_edge.prefixes import common_prefix
from minicpm_edge.runtime.prefix_steps import PrefixSteps

# Every request compares its prompt with every context.
_MAX_CONTEXTS = 64
# Running requests may use this many rows beyond the budget, so that starting a short request evicts nothing.
_GRACE_ROWS = 2 * STEP


class _IdleContext(NamedTuple):
    owner: Hashable
    worth: float


class Wanted(NamedTuple):
    """What a request looks for among the contexts."""

    tokens: list[int]
    partition: str
    drafting: bool
    steps: PrefixSteps | None = None

    def shared_with(self, other: list[int], is_finished: bool = False) -> int:
        """How many tokens can be reused from `other`. The last token always needs a pass, for its logits."""
        shared = common_prefix(other, self.tokens)
        if self.steps:
            shared = self.steps.round_down(shared, is_finished and shared == len(other))
        return min(shared, len(self.tokens) - 1)


class Pool:
    """It evicts by GreedyDual.

    A context's worth is its length, plus the worth of the last one evicted before it was added.
    """

    def __init__(self, target: Target, draft: Draft | None, budget: int) -> None:
        self._target, self._draft, self._budget = target, draft, budget
        self._token_bytes = token_bytes([model.config for model in (target, draft) if model], target.cache_dtype.size)
        self.idle: dict[Context, _IdleContext] = {}  # the least recently used first
        self._floor = 0.0

    @property
    def nbytes(self) -> int:
        return sum(context.nbytes for context in self.idle)

    def bytes_for(self, tokens: int) -> int:
        return capacity_for(tokens) * self._token_bytes

    def reusable(self, context: Context, wanted: Wanted) -> int:
        if context.partition != wanted.partition:
            return 0
        shared = wanted.shared_with(context.tokens, is_finished=context in self.idle)
        return min(shared, context.draft_length) if wanted.drafting else shared

    def take(self, wanted: Wanted, owner: Hashable, busy: Sequence[Context], free: int) -> Context:
        """A context of at most `free` bytes, with as much of the prompt as an idle or a `busy` context holds.

        An owner, such as a chat, rewinds its own context. A context that belongs to anyone else is copied.
        """
        prompt, partition = wanted.tokens, wanted.partition

        def expendable(context: Context) -> bool:
            if context not in self.idle or (self.idle[context].owner, context.partition) != (owner, partition):
                return False
            return owner is not None or common_prefix(context.tokens, prompt) == min(context.length, len(prompt))

        lengths = {context: self.reusable(context, wanted) for context in [*self.idle, *busy]}
        source = max(lengths, key=lambda context: (lengths[context], expendable(context)), default=None)
        for context in [context for context in self.idle if (owner or context is source) and expendable(context)]:
            del self.idle[context]
        needed = self.bytes_for(len(prompt))
        self.evict(needed + sum(context.nbytes for context in busy))
        if source is None or not lengths[source]:
            context = Context(self._target, self._draft)
        elif source in self.idle or source in busy or source.nbytes > max(needed, min(4 * needed, free)):
            context = source.fork(lengths[source], len(prompt))
        else:
            context = source  # It is the owner's own or has just been evicted, and is about the right size.
            context.rewind(lengths[source])
        context.drafting, context.partition = wanted.drafting, partition
        return context

    def give_back(self, context: Context, owner: Hashable) -> None:
        context.settle()
        if context.length and context.nbytes <= self._budget:
            self.idle[context] = _IdleContext(owner, self._floor + context.length)
            self.evict(0)

    def evict(self, in_use: int) -> None:
        """Evict until the idle contexts fit beside `in_use` bytes."""
        budget = self._budget - max(0, in_use - self.bytes_for(_GRACE_ROWS))
        while self.idle and (self.nbytes > budget or len(self.idle) > _MAX_CONTEXTS):
            self._floor = self.idle.pop(min(self.idle, key=lambda context: self.idle[context].worth)).worth

    def drop(self, partition: str, should_drop: Callable[[Any], bool]) -> None:
        """`should_drop` is asked about the owner of each idle context in the partition."""
        self.idle = {
            c: entry for c, entry in self.idle.items() if c.partition != partition or not should_drop(entry.owner)
        }
