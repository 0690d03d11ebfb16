"""For the dialects whose reply is a list of blocks: runs of text, runs of reasoning, and tool calls."""

import json
from abc import abstractmethod
from collections.abc import Iterator

from minicpm_edge import Event, Reasoning, Text, ToolCall, ToolCallDelta
from minicpm_edge.server.dialects.base import Dialect
from minicpm_edge.server.fields import Body
from minicpm_edge.server.state import ServerState

TextKind = type[Text] | type[Reasoning]


class BlockDialect(Dialect):
    """A run stays open until something of another kind comes, or the reply ends."""

    def __init__(self, body: Body, state: ServerState, client: str = "") -> None:
        self.blocks: list[Body] = []
        self._open: TextKind | str | None = None  # or a call's id
        self._texts: list[str] = []
        super().__init__(body, state, client)

    def event(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text | Reasoning):
            if self._open is not type(event):
                yield from self.close_run()
                self._open, self._texts = type(event), []
                yield from self.run_opened(type(event))
            self._texts.append(event.text)
            yield self.run_grew(type(event), event.text)
        elif isinstance(event, ToolCallDelta):
            if self._open != event.id:
                yield from self.close_run()
                self._open, self._texts = event.id, []
                yield self.call_opened(event.id, event.name)
            self._texts.append(event.arguments)
            yield self.call_grew(event.arguments)
        elif isinstance(event, ToolCall):
            if self._open != event.id:
                yield from self.event(
                    index, ToolCallDelta(event.id, event.name, json.dumps(event.arguments, ensure_ascii=False))
                )
            self._open = None
            yield from self.call_closed("".join(self._texts), event)

    def close_run(self, complete: bool = True) -> Iterator[str]:
        kind, self._open = self._open, None
        if isinstance(kind, str):
            yield from self.call_closed("".join(self._texts), None)
        elif kind:
            yield from self.run_closed(kind, "".join(self._texts), complete)

    @abstractmethod
    def run_opened(self, kind: TextKind) -> Iterator[str]: ...

    @abstractmethod
    def run_grew(self, kind: TextKind, text: str) -> str: ...

    @abstractmethod
    def run_closed(self, kind: TextKind, text: str, complete: bool) -> Iterator[str]: ...

    @abstractmethod
    def call_opened(self, call_id: str, name: str) -> str: ...

    @abstractmethod
    def call_grew(self, arguments: str) -> str: ...

    @abstractmethod
    def call_closed(self, arguments: str, call: ToolCall | None) -> Iterator[str]:
        """With no call, the model never finished it."""
