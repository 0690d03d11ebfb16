"""Warm contexts under one byte budget. Reuse is decided on token ids, never on text."""

from collections.abc import Hashable, Sequence

from minicpm_edge.decoding.context import Context
from minicpm_edge.models.cache import capacity_for, token_bytes
from minicpm_edge.models.draft import Draft
from minicpm_edge.models.target import Target

# Every request compares its prompt with every context.
_MAX_CONTEXTS = 64


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Pool:
    def __init__(self, target: Target, draft: Draft | None, budget: int) -> None:
        self._target, self._draft, self._budget = target, draft, budget
        configs = [target.config] + ([draft.config] if draft else [])
        self._token_bytes = token_bytes(configs, target.dtype.size)
        self._idle: dict[Context, Hashable] = {}  # to its owner, the least recently used first

    @property
    def nbytes(self) -> int:
        return sum(context.nbytes for context in self._idle)

    def take(self, prompt: Sequence[int], owner: Hashable, drafting: bool) -> Context:
        """A context that holds as much of the prompt as is cached, short of its last token.

        An owner, such as a chat, rewinds its own context. What belongs to another is copied from.
        """

        def reusable(context: Context) -> int:
            shared = min(common_prefix(context.tokens, prompt), len(prompt) - 1)
            return min(shared, context.draft_length) if drafting else shared

        def expendable(context: Context) -> bool:
            if self._idle[context] != owner:
                return False
            return owner is not None or common_prefix(context.tokens, prompt) == min(context.length, len(prompt))

        source = max(self._idle, key=lambda context: (reusable(context), expendable(context)), default=None)
        shared = reusable(source) if source else 0
        for context in [context for context in self._idle if expendable(context) and (owner or context is source)]:
            del self._idle[context]
        needed = capacity_for(len(prompt)) * self._token_bytes
        self.make_room(needed)
        if source is None or not shared:
            context = Context(self._target, self._draft)
        elif source in self._idle or source.nbytes > 4 * needed:
            context = source.fork(shared, len(prompt))
        else:
            context = source  # It is the owner's own or has just been evicted, and is about the right size.
            context.rewind(shared)
        context.drafting = drafting
        return context

    def give_back(self, context: Context, owner: Hashable) -> None:
        context.settle()
        if context.length and context.nbytes <= self._budget:
            self._idle[context] = owner
            self.make_room(0)

    def make_room(self, in_use: int) -> None:
        """Evict until the idle contexts fit beside `in_use` bytes."""
        for context in list(self._idle):
            if self.nbytes + in_use <= self._budget and len(self._idle) <= _MAX_CONTEXTS:
                return
            del self._idle[context]

    def clear(self) -> None:
        self._idle.clear()
