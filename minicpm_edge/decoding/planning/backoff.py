"""Pauses the draft of a lone sequence while it costs more than it yields. Time is in plain steps.

A drafted round earns credit by its tokens and spends it by its cost, so credit is the lead over plain decoding.
"""

# The credit at the start, after a long pause, and at most.
_FIRST_CREDIT, _PROBE_CREDIT, _CREDIT_CAP = 3.0, 0.1, 8.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 3, 64
# A draft that has lost this much over its whole life is not merely in a bad stretch, and may rest for longer.
_HOPELESS_LOSS, _LONGEST_PAUSE_IF_HOPELESS = 8.0, 512
# A pause lasts so long that probing a losing draft costs about this share of the time.
_PROBE_SHARE = 0.01
_MEMORY = 10


class Backoff:
    def __init__(self) -> None:
        self.pause = 0  # tokens left to write without the draft
        self._credit = _FIRST_CREDIT
        self._rounds, self._saved = 0, 0.0
        self._tokens, self._cost = 2.0, 1.5  # of a drafted round, on average

    @property
    def rate(self) -> float:
        """The tokens that a step's worth of time has been yielding."""
        return 1.0 if self.pause else max(1.0, self._tokens / self._cost)

    def begin_reply(self) -> None:
        """A losing draft sits out the rest of its pause, or short replies would each pay for a probe."""
        if self._tokens > self._cost:
            self.pause, self._credit = 0, max(self._credit, _FIRST_CREDIT)

    def pause_briefly(self) -> None:
        """Pauses the draft for just long enough to time a plain step."""
        self.pause = max(self.pause, _SHORTEST_PAUSE + 1)

    def undrafted(self, tokens: int) -> None:
        self.pause = max(0, self.pause - tokens)

    def drafted(self, tokens: int, cost: float, promising: bool) -> None:
        """`promising`: its first token was right, verified or not. That excuses all but a hopeless draft."""
        self._rounds += 1
        self._saved += tokens - cost
        weight = 1 / min(self._rounds + 1, _MEMORY)
        self._tokens += weight * (tokens - self._tokens)
        self._cost += weight * (cost - self._cost)
        self._credit = min(_CREDIT_CAP, self._credit + tokens - cost)
        hopeless = self._saved < -_HOPELESS_LOSS
        if self._credit >= 0 or (promising and not hopeless):
            return
        if self._tokens > self._cost:
            self.pause, self._credit = _SHORTEST_PAUSE, _FIRST_CREDIT
        else:
            owed = int((_PROBE_CREDIT - self._credit) / _PROBE_SHARE)
            longest = _LONGEST_PAUSE_IF_HOPELESS if hopeless else _LONGEST_PAUSE
            self.pause, self._credit = max(_SHORTEST_PAUSE, min(longest, self.pause + owed)), _PROBE_CREDIT
