"""Splits a reply's text into reasoning, answer and tool calls. The result does not depend on how the text arrives."""

import uuid
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from minicpm_edge.events import Reasoning, Text, ToolCall
from minicpm_edge.text.prompt.declarations import Schema
from minicpm_edge.text.reply.calls import CLOSE, END_WRAPPER, OPEN, WRAPPER, Parsed, parse_call
from minicpm_edge.text.reply.quotes import is_quoted

END_THINK = "</think>"
ReplyPart = Reasoning | Text | ToolCall


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, arguments)


def _before_partial(text: str, marker: str) -> int:
    """Where the longest ending of `text` that could grow into `marker` starts."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


def _before(text: str, markers: Sequence[str], final: bool) -> tuple[int, int | None]:
    """How much of the text certainly comes before any marker, and where the first marker is.

    Newlines beside a marker belong to it.
    """
    at = min((at for marker in markers if (at := text.find(marker)) >= 0), default=None)
    if at is None and (final or not markers):
        return len(text), None
    safe = min(_before_partial(text, marker) for marker in markers) if at is None else at
    return len(text[:safe].rstrip("\n")), at


class StopFilter:
    """Passes text up to the stop string that is completed first, and holds back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._by_start: dict[str, list[str]] = {}
        for stop in stops:
            self._by_start.setdefault(stop[0], []).append(stop)
        self.held = ""
        self.stop_string: str | None = None

    def feed(self, text: str) -> str:
        text = self.held + text
        stops = [stop for start in self._by_start.keys() & text for stop in self._by_start[start]]
        found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stop_string, self.held = text[start:end], ""
            return text[:start]
        safe = min((_before_partial(text, stop) for stop in stops), default=len(text))
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


class Splitter:
    def __init__(
        self,
        thinking: bool,
        tools: Mapping[str, Schema],
        stops: Sequence[str] = (),
        constrained_tools: Set[str] = frozenset(),
        has_marker: bool = False,
    ) -> None:
        """If the model has a marker token, only that token opens a call.

        Otherwise its letters do, unless they are quoted.
        """
        self.thinking, self.tools = thinking, tools
        self._constrained_tools, self._stops = constrained_tools, StopFilter(stops)
        self._fed = self._held = ""  # all of the text, and the end of it that is still held back
        self._markers: set[int] | None = set() if has_marker else None  # The positions of marker tokens in the text.
        self._after_tag = thinking  # newlines that follow a tag are layout, not text
        self._after_call = False
        self._after_last_tag = 0  # a position in the text. A quotation cannot stay open past the reasoning or a call
        self.open_call = ""  # the text of a call in the answer that is still being written
        self._searched: int | None = None  # in an open call, how far we have searched for its closing tag
        # A second splitter that reads on from a call in the reasoning. That call counts only if nothing but calls
        # follows it.
        self._trial: Splitter | None = None
        self._tried, self._tried_calls = 0, list[ToolCall]()

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.stop_string

    @property
    def reasoning_ends_in_calls(self) -> bool:
        return self.thinking and bool(self._tried_calls) and self._trial is not None and not self._trial._held.strip()

    def end_reasoning(self, keep_calls: bool) -> list[ReplyPart]:
        """The turn has ended, or the answer begins, with no text held over from the reasoning."""
        said: list[ReplyPart] = list(self._tried_calls) if keep_calls else []
        self.thinking, self._after_tag, self._held, self._after_last_tag = False, True, "", len(self._fed)
        return said

    def feed(
        self, text: str, final: bool = False, reasoning_only: bool = False, is_marker: bool = False
    ) -> list[ReplyPart]:
        """`final` ends the reply: whatever was held back comes out as what it is, which is text."""
        self._fed += text
        if is_marker and self._markers is not None:
            self._markers.add(len(self._fed) - len(OPEN))
        self._held += text
        self.open_call, said = "", list[ReplyPart]()
        if self.thinking:
            said += self._reasoning(final)
            if reasoning_only and not self.thinking:
                self.end_reasoning(keep_calls=False)
        if not self.thinking:
            said += self._answer(final)
        if final:
            said.append(Text(self._stops.flush()))
        return [piece for piece in said if isinstance(piece, ToolCall) or piece.text]

    @property
    def _openers(self) -> tuple[str, ...]:
        return (OPEN, WRAPPER) if self.tools else ()

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _before_held(self, at: int) -> str:
        return self._fed[: len(self._fed) - len(self._held) + at]

    def _may_open_a_call(self, start: int) -> bool:
        """A model may repeat a call from a page or a file. It then writes ordinary tokens, and not the marker token."""
        if self._markers is None:
            return not is_quoted(self._before_held(start)[self._after_last_tag :])
        return len(self._fed) - len(self._held) + self._held.find(OPEN, start) in self._markers

    def _skip_layout(self) -> None:
        if self._after_tag:
            self._held = self._held.lstrip("\n")
            self._after_tag = not self._held

    def _reasoning(self, final: bool) -> Iterator[ReplyPart]:
        self._skip_layout()
        while not final and END_THINK not in self._held:
            length, at = _before(self._held, (END_THINK, *self._openers), final)
            yield Reasoning(self._take(length))
            if at is None or self._only_calls_from(at - length):
                return
            yield Reasoning(self._take(at - length + 1))
        length, at = _before(self._held, (END_THINK,), final)
        yield Reasoning(self._take(length))
        if at is not None:
            self._take(at - length + len(END_THINK))
            self.thinking, self._after_tag, self._after_last_tag = False, True, len(self._before_held(0))

    def _only_calls_from(self, start: int) -> bool:
        if not self._trial:
            self._trial, self._tried, self._tried_calls = Splitter(False, self.tools), start, []
            self._trial._fed, self._trial._markers = self._before_held(start), self._markers
        said, self._tried = self._trial.feed(self._held[self._tried :]), len(self._held)
        self._tried_calls += [piece for piece in said if isinstance(piece, ToolCall)]
        if not all(isinstance(piece, ToolCall) for piece in said):
            self._trial = None
        return self._trial is not None

    def _answer(self, final: bool) -> Iterator[ReplyPart]:
        while not self.stopped:
            self._skip_layout()
            if self._after_call and (rest := self._held.lstrip()).startswith(END_WRAPPER):
                self._held = rest.removeprefix(END_WRAPPER)
                continue
            length, at = _before(self._held, self._openers, final)
            if self._after_call and not final and END_WRAPPER.startswith(rest):
                return
            if self._held[:length].strip() or not self._after_call:  # Space around calls is dropped.
                self._after_call = False
                yield Text(self._stops.feed(self._take(length)))
                at = None if at is None else at - length
            if at is None or self.stopped:
                return
            call = self._call_at(at, final)
            if isinstance(call, Parsed):
                self._take(at + call.length)
                self._after_call, self._after_last_tag = True, len(self._before_held(0))
                yield Text(self._stops.flush())
                yield new_call(call.name, call.arguments)
            elif call is not None:
                self.open_call = self._held[at:] if call == "open" and not self._stops.held else ""
                return
            else:
                self._after_call = False
                yield Text(self._stops.feed(self._take(at + 1)))

    def _call_at(self, start: int, final: bool) -> Parsed | str | None:
        # Parsing a long call again for each token would take quadratic time.
        if not final and self._searched is not None and self._held.find(CLOSE, self._searched) < 0:
            call: Parsed | str | None = "open"
        else:
            call = parse_call(self._held[start:], self.tools, self._constrained_tools)
            call = call if call in (None, "opening") or self._may_open_a_call(start) else None
        self._searched = max(0, len(self._held) - len(CLOSE) + 1) if call == "open" and not final else None
        return None if final and isinstance(call, str) else call
