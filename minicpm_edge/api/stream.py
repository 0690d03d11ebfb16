"""A reply as it is written, for `for` and `async for` alike."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, Generic, Self

from minicpm_edge.api.driver import Driver
from minicpm_edge.api.tool_loop import Flow
from minicpm_edge.api.turn import Turn
from minicpm_edge.errors import InputError
from minicpm_edge.events import Done, Event, Notice, Parsed, Reply


class Stream(Generic[Parsed]):
    """Yields events, the last of them `Done`. Leaving the loop or dropping the stream cancels the work."""

    _done = True  # for `__del__`, in case `__init__` fails or is interrupted

    def __init__(
        self,
        flow: Flow,
        complete: Callable[[Reply], Reply] = lambda reply: reply,
        turn: Turn | None = None,
        survives_dropping: bool = False,
    ) -> None:
        self._driver, self._complete, self._survives_dropping = Driver(flow), complete, survives_dropping
        self._tool_turn = turn if turn and turn.runs_tools else None
        self._reply: Reply | None = None
        self._last_events: deque[Event] = deque()
        self._done = False

    def cancel(self) -> None:
        """Stop within one pass, and keep the partial reply. Safe from any thread."""
        if not self._done:
            self._driver.cancel()

    def wait(self) -> Reply[Parsed]:
        """Wait for the reply. The events can still be read afterwards, unless the stream runs tools."""
        try:
            for _ in self if self._tool_turn else ():
                pass
            self._driver.channel.wait()
        except BaseException:
            self.cancel()
            raise
        if not (reply := self.reply):
            raise self._driver.channel.error or InputError(
                "Another thread is reading this stream. Get the reply in that thread."
            )
        return reply

    async def _await(self) -> Reply[Parsed]:
        try:
            if self._tool_turn:
                async for _ in self:
                    pass
            await self._driver.channel.await_finish()
        except BaseException:
            self.cancel()
            raise
        return self.wait()

    def __await__(self) -> Generator[Any, None, Reply[Parsed]]:
        return self._await().__await__()

    @property
    def reply(self) -> Reply[Parsed] | None:
        """None until the stream has finished. After `cancel`, this waits for the pass in flight."""
        if self._driver.cancelled:
            self._driver.channel.wait()
        reply = self._driver.channel.reply
        if reply and self._tool_turn and self._tool_turn.calls(reply):
            if self._driver.cancelled:
                return replace(reply, finish_reason="cancelled")
            return reply if self._done else None
        if reply and not self._reply:
            self._reply = self._complete(reply)
        return self._reply

    def _after_the_driver(self) -> Event | None:
        """The stream ends with the notices that completing the reply added, and then `Done`."""
        if not self._done and (reply := self._driver.channel.reply):
            self._done = True
            final = self.reply or reply
            self._last_events.extend([*map(Notice, final.notices[len(reply.notices) :]), Done(final)])
        return self._last_events.popleft() if self._last_events else None

    def __iter__(self) -> Iterator[Event]:
        try:
            while event := self._driver.next_event() or self._after_the_driver():
                yield event
        finally:
            self.cancel()

    def __aiter__(self) -> AsyncIterator[Event]:
        return _AsyncEvents(self._anext, self.cancel)

    async def _anext(self) -> Event:
        try:
            if event := await self._driver.anext_event() or self._after_the_driver():
                return event
            raise StopAsyncIteration
        except BaseException:
            self.cancel()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
        self._driver.channel.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()
        await self._driver.channel.await_finish()

    def __del__(self) -> None:
        if not (self._done or self._survives_dropping or self._driver.channel.finished):
            self.cancel()


class _AsyncEvents:
    """Not an async generator: after a `break`, the event loop would close that only later."""

    def __init__(self, following: Callable[[], Awaitable[Event]], cancel: Callable[[], None]) -> None:
        self._following, self._cancel = following, cancel

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Event]:
        return self._following()

    def __del__(self) -> None:
        self._cancel()
