"""A reply's text into reasoning, answer and tool calls. However it is cut into chunks, the result is the same."""

import uuid
from collections.abc import Iterator, Mapping, Sequence

from minicpm_edge.events import Reasoning, Text, ToolCall
from minicpm_edge.text.calls import CLOSE, OPEN, Parsed, parse_call
from minicpm_edge.text.schemas import Schema

END_THINK = "</think>"
Piece = Reasoning | Text | ToolCall


def _before_partial(text: str, marker: str) -> int:
    """Where the longest ending of `text` that could grow into `marker` starts."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


def _before(text: str, marker: str, final: bool) -> tuple[int, bool]:
    """How much is sure to come before the marker, and whether it is there. Newlines next to it belong to it."""
    at = text.find(marker)
    if at < 0 and final:
        return len(text), False
    return len(text[: at if at >= 0 else _before_partial(text, marker)].rstrip("\n")), at >= 0


class StopFilter:
    """Passes text up to the stop string that is completed first, and holds back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def feed(self, text: str) -> str:
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((_before_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Splitter:
    def __init__(self, thinking: bool, tools: Mapping[str, Schema], stops: Sequence[str]) -> None:
        self.thinking = thinking
        self._tools, self._stops = tools, StopFilter(stops)
        self._held = ""
        self._after_tag = thinking  # newlines that follow a tag are layout, not text
        self._after_call = False
        self._searched: int | None = None  # in an open call, how far there is no closing tag

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def feed(self, text: str, final: bool = False) -> list[Piece]:
        """`final` ends the reply: whatever was held back comes out as what it is, which is text."""
        self._held += text
        pieces: list[Piece] = []
        if self.thinking:
            pieces += self._reasoning(final)
        if not self.thinking:
            pieces += self._answer(final)
        if final:
            pieces.append(Text(self._stops.flush()))
        return [piece for piece in pieces if isinstance(piece, ToolCall) or piece.text]

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _skip_layout(self) -> None:
        if self._after_tag:
            self._held = self._held.lstrip("\n")
            self._after_tag = not self._held

    def _reasoning(self, final: bool) -> Iterator[Piece]:
        self._skip_layout()
        length, closed = _before(self._held, END_THINK, final)
        yield Reasoning(self._take(length))
        if closed:
            self._take(self._held.index(END_THINK) + len(END_THINK))
            self.thinking, self._after_tag = False, True

    def _answer(self, final: bool) -> Iterator[Piece]:
        while not self.stopped:
            self._skip_layout()
            length, found = _before(self._held, OPEN, final) if self._tools else (len(self._held), False)
            if self._after_call and not self._held[:length].strip() and not found:
                return  # Space after the last call is dropped.
            if not found:
                self._after_call = False
                yield Text(self._stops.feed(self._take(length)))
                return
            if self._held[:length].strip() or not self._after_call:
                self._after_call = False
                yield Text(self._stops.feed(self._take(length)))
            start = self._held.index(OPEN)
            call = None if self.stopped else self._call_at(start, final)
            if isinstance(call, Parsed):
                self._take(start + call.length)
                self._after_call = True
                yield Text(self._stops.flush())
                yield ToolCall(f"call_{uuid.uuid4().hex[:24]}", call.name, call.arguments)
            elif call is not None:
                return
            elif not self.stopped:
                self._after_call = False
                yield Text(self._stops.feed(self._take(start + len(OPEN))))

    def _call_at(self, start: int, final: bool) -> Parsed | str | None:
        # Parsing a long call again for each token would take quadratic time.
        if not final and self._searched is not None and self._held.find(CLOSE, self._searched) < 0:
            call: Parsed | str | None = "open"
        else:
            call = parse_call(self._held[start:], self._tools)
        self._searched = max(0, len(self._held) - len(CLOSE) + 1) if call == "open" and not final else None
        return None if final and isinstance(call, str) else call
