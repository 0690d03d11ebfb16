"""One request as the loop sees it: token ids in, token ids out."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.copies import CopyIndex
from minicpm_edge.decoding.drafting.habits import LayoutHabits
from minicpm_edge.decoding.planning.outlook import Outlook
from minicpm_edge.decoding.sampling.sampler import Sampler


@dataclass(eq=False)
class Continuation:
    """It reads until nothing is `unread`, and then writes in rounds from its anchor."""

    context: Context
    unread: list[int]
    sampler: Sampler
    outlook: Outlook
    end_ids: Set[int] = field(default_factory=frozenset)
    anchor: int | None = None  # chosen, and not yet processed
    copies: CopyIndex | None = None
    habits: LayoutHabits = field(default_factory=LayoutHabits)

    @property
    def writing(self) -> bool:
        going_on = self.outlook.tokens_left > 0 and self.anchor not in self.end_ids
        return not self.unread and self.anchor is not None and going_on

    @property
    def place(self) -> tuple[int, int | None]:
        """Work that was started ahead still holds as long as this has not changed."""
        return self.context.length, self.anchor

    @property
    def expects_skeleton(self) -> bool:
        """Whether a grammar may soon offer a good guess, which a step that ran ahead would miss."""
        state = self.sampler.grammar_state
        return bool(self.copies and state and (state.after_layout or len(self.outlook.copy.tokens) > 2))

    def advance(self, tokens: Sequence[int]) -> None:
        """The target has chosen these, and the context has all but the last. Raises if a grammar has failed."""
        self.anchor = tokens[-1]
        self.outlook.tokens_left -= len(tokens)
        self.sampler.note(tokens)
        if self.copies:
            self.copies.extend(tokens)
        if guide := self.sampler.guide:
            for token in tokens:
                if self.copies and (state := self.sampler.grammar_state):
                    self.habits.note(state, token)
                guide.follow(token)

    def take_back(self, tokens: Sequence[int], anchor: int | None) -> None:
        """Undo the end of the last round, so that the reply goes on from `anchor`, the token before."""
        self.anchor = anchor
        self.outlook.tokens_left += len(tokens)
        self.sampler.forget(tokens)
        self.context.rewind(self.context.length - len(tokens))
        if self.copies:
            self.copies.shorten(len(tokens))
