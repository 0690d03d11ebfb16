"""Whether several requests are better served by guesses or by plain batching."""

from collections.abc import Sequence

from minicpm_edge.decoding.planning.costs import Costs, PassShape
from minicpm_edge.decoding.planning.outlook import Outlook
from minicpm_edge.decoding.planning.selection import COPY_MARGIN, Alternatives, survival_of

# Guesses must promise this much more than plain batching, which runs ahead, and more for each pass that they have lost.
_MARGIN, _MARGIN_A_PASS_LOST = 1.03, 0.3
# Until plain batching is timed its cost is a guess, and one that was too high would never be put right.
_MARGIN_UNTIMED = 1.4
_FORGIVEN_A_PASS, _MOST_CREDIT = 0.003, 2.0


class Company:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._credit = 0.0  # the plain passes that guessing has saved

    @property
    def can_afford_trials(self) -> bool:
        """Everyone pays for a trial of a wide pass."""
        return self._credit > _MOST_CREDIT / 2

    def choose(self, outlooks: Sequence[Outlook]) -> float:
        """Draft for none, the better half or all, whichever would write the fastest, and give that speed."""
        fixed = [outlook for outlook in outlooks if outlook.wanted != "plain"]
        copies = {o: survival_of(o, o.copy) for o in outlooks if o.scheduled and o.copy.tokens}
        able = [o for o in outlooks if o.scheduled and o.drafted != "plain" and o.tokens_left > 1]
        able = [o for o in able if o not in copies or sum(copies[o]) < o.survival.sum() + COPY_MARGIN]
        able.sort(key=lambda outlook: -outlook.survival.sum())
        shape = PassShape(sum(outlook.length for outlook in outlooks) // len(outlooks), len(outlooks))
        rows, candidates = len(outlooks) + sum(outlook.block_size for outlook in fixed), []
        for count in sorted({0, (len(able) + 1) // 2, len(able)}):
            hoped = [own for outlook in able[:count] for own in outlook.survival.tolist()]
            hoped += [own for outlook, survival in copies.items() if outlook not in able[:count] for own in survival]
            options = Alternatives(self._costs, rows, sorted(hoped, reverse=True), shape)
            rate = options.best_rate(self._costs.draft(shape.length, count + len(fixed)))
            candidates.append((rate, -count, options.best(rate)[0]))
        rate, fewer, guesses = max(candidates)
        plain = len(outlooks) / self._plain_cost(shape)
        if not fixed and rate < plain * self._margin(len(outlooks)):
            return plain
        for outlook in copies if guesses else ():
            outlook.wanted = "copy"
        for outlook in able[:-fewer]:
            outlook.wanted = outlook.drafted
        return rate

    def observe(self, tokens: int, cost: float, shape: PassShape) -> None:
        saved = tokens / shape.segments - cost / self._plain_cost(shape)
        self._credit = max(-_MOST_CREDIT, min(_MOST_CREDIT, self._credit + saved + _FORGIVEN_A_PASS))

    def _margin(self, requests: int) -> float:
        least = _MARGIN if self._costs.has_timed(requests) else _MARGIN_UNTIMED
        return least + _MARGIN_A_PASS_LOST * max(0.0, -self._credit)

    def _plain_cost(self, shape: PassShape) -> float:
        return self._costs.round(shape.segments, PassShape(shape.length, shape.segments))
