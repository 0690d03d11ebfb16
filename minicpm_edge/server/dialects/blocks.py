"""For the dialects whose reply is a list of blocks: runs of text, runs of reasoning, and tool calls."""

from abc import abstractmethod
from collections.abc import Iterator

from minicpm_edge import Event, Reasoning, Text, ToolCall
from minicpm_edge.server.dialects.base import Dialect
from minicpm_edge.server.fields import Body
from minicpm_edge.server.service import Service

Run = type[Text] | type[Reasoning]


class BlockDialect(Dialect):
    """A run stays open until something of another kind comes, or the reply ends."""

    def __init__(self, body: Body, service: Service) -> None:
        self.blocks: list[Body] = []
        self._open: Run | None = None
        self._texts: list[str] = []
        super().__init__(body, service)

    def event(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text | Reasoning):
            if self._open is not type(event):
                yield from self.close_run()
                self._open, self._texts = type(event), []
                yield from self.run_opened(type(event))
            self._texts.append(event.text)
            yield self.run_grew(type(event), event.text)
        elif isinstance(event, ToolCall):
            yield from self.close_run()
            yield from self.called(event)

    def close_run(self, complete: bool = True) -> Iterator[str]:
        if kind := self._open:
            self._open = None
            yield from self.run_closed(kind, "".join(self._texts), complete)

    @abstractmethod
    def run_opened(self, kind: Run) -> Iterator[str]: ...

    @abstractmethod
    def run_grew(self, kind: Run, text: str) -> str: ...

    @abstractmethod
    def run_closed(self, kind: Run, text: str, complete: bool) -> Iterator[str]: ...

    @abstractmethod
    def called(self, call: ToolCall) -> Iterator[str]: ...
