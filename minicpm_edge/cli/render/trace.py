"""`--trace`: a line for each round, on stderr."""

import json
import os
from collections.abc import Sequence
from itertools import count

from minicpm_edge import Event, Round
from minicpm_edge.cli.console import say
from minicpm_edge.cli.render.views import View

_SHOWN_TOKENS = 8


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def trace_line(number: int, played: Round) -> str:
    """Each proposed token is followed by its chance of being right."""
    rated = [f"{_quoted(token)} {chance:.0%}" for token, chance in zip(played.proposed, played.chances, strict=True)]
    if len(rated) > _SHOWN_TOKENS:
        rated[_SHOWN_TOKENS:] = [f"and {len(rated) - _SHOWN_TOKENS} more"]
    parts = [
        f"{number:3} {played.seconds * 1000:5.1f} ms",
        f"{played.source}: {', '.join(rated)}" if rated else "no proposal",
        f"verified {played.verified} ({played.reason})",
        f"accepted {played.accepted}",
        f"wrote {_quoted(''.join(played.written))}",
    ]
    return " | ".join(parts)


class TracedView:
    """Where the reply goes to the same screen or file as the trace, it is shown after it."""

    def __init__(self, view: View) -> None:
        self._view, self._numbers = view, count(1)
        self._waits = os.path.sameopenfile(1, 2)
        self._waiting: list[Event] = []

    def show(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Round):
                say(trace_line(next(self._numbers), event), dim=True)
            else:
                self._waiting.append(event)
        if not self._waits:
            self._flush()

    def _flush(self) -> None:
        self._view.show(self._waiting)
        self._waiting = []

    def close(self) -> None:
        self._flush()
        self._view.close()
