"""Pauses the draft of a single sequence while it costs more than it gains. Time is counted in plain steps.

A drafted round adds its tokens to the credit and subtracts its cost. So the credit is the lead over plain decoding, and
the draft is paused when that runs out.
"""

# The credit at the start, after a long pause, and at most.
_FIRST_CREDIT, _PROBE_CREDIT, _CREDIT_CAP = 3.0, 0.1, 8.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 3, 64
# A draft that has lost this much in total is not just in a bad stretch, so its pauses may be longer.
_HOPELESS_LOSS, _LONGEST_PAUSE_IF_HOPELESS = 8.0, 512
# Pauses are long enough that retrying a losing draft costs about this share of the time.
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
        """The tokens that have recently been written in the time of one plain step."""
        return 1.0 if self.pause else max(1.0, self._tokens / self._cost)

    def begin_reply(self) -> None:
        """A losing draft stays paused in a new reply. Otherwise every short reply would pay for trying it again."""
        if self._tokens > self._cost:
            self.pause, self._credit = 0, max(self._credit, _FIRST_CREDIT)

    def pause_briefly(self) -> None:
        """Pauses the draft for just long enough to time a plain step."""
        self.pause = max(self.pause, _SHORTEST_PAUSE + 1)

    def undrafted(self, tokens: int) -> None:
        self.pause = max(0, self.pause - tokens)

    def drafted(self, tokens: int, cost: float, promising: bool) -> None:
        """Counts a drafted round.

        It is `promising` if its first token was right, which avoids a pause unless the draft is hopeless.
        """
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
