"""A reply as it is written, for `for` and `async for` alike."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, Self

from minicpm_edge.api.calling import Caller
from minicpm_edge.api.turn import Turn
from minicpm_edge.errors import InputError
from minicpm_edge.events import Done, Event, Notice, Parsed, Reply, ToolCall
from minicpm_edge.runtime.channel import Channel


class Stream(Generic[Parsed]):
    """Yields events, the last of them `Done`. Leaving the loop or dropping the stream cancels the work."""

    _done = True  # until it is whole, should making it be interrupted

    def __init__(
        self,
        channel: Channel,
        complete: Callable[[Reply], Reply] = lambda reply: reply,
        turn: Turn | None = None,
        outlives_us: bool = False,
    ) -> None:
        self._channel, self._complete, self._turn, self._outlives_us = channel, complete, turn, outlives_us
        self._reply: Reply | None = None
        self._caller = Caller(turn) if turn and turn.runs_tools else None
        self._to_run: deque[ToolCall] = deque()
        self._step: Reply | None = None  # whose calls are being run
        self._last: deque[Event] = deque()
        self._cancelled = self._done = False

    def cancel(self) -> None:
        """Stop within one pass, and keep the partial reply. Safe from any thread."""
        if not self._done:
            self._cancelled = True
            self._channel.cancel()
            if self._caller:
                self._caller.cancel()

    def wait(self) -> Reply[Parsed]:
        """For the reply, as `await stream` does. Events stay to be read, unless it must read them to run tools."""
        try:
            for _ in self if self._caller else ():
                pass
            self._channel.wait()
        except BaseException:
            self.cancel()
            raise
        if not (reply := self.reply):
            raise self._channel.error or InputError("Another thread is reading this stream. Take the reply there.")
        return reply

    async def _await(self) -> Reply[Parsed]:
        try:
            if self._caller:
                async for _ in self:
                    pass
            await self._channel.await_finish()
        except BaseException:
            self.cancel()
            raise
        return self.wait()

    def __await__(self) -> Generator[Any, None, Reply[Parsed]]:
        return self._await().__await__()

    @property
    def reply(self) -> Reply[Parsed] | None:
        """None until the stream has finished. After `cancel`, this waits for the pass in flight."""
        if self._cancelled:
            self._channel.wait()
        reply = self._channel.reply
        if reply and self._calls(reply):
            if self._cancelled:
                return replace(reply, finish_reason="cancelled")
            return reply if self._done else None
        if reply and not self._reply:
            self._reply = self._complete(reply)
        return self._reply

    def _calls(self, reply: Reply) -> Sequence[ToolCall]:
        return self._turn.calls(reply) if self._turn else ()

    def _go_on(self, reply: Reply) -> None:
        """To the request that follows the reply's tools, or else to the end."""
        if self._turn and self._calls(reply) and not self._cancelled and (following := self._turn.go_on()):
            self._channel = following
            if self._cancelled:
                following.cancel()
            return
        self._done = True
        final = self.reply or reply
        self._last.extend([*map(Notice, final.notices[len(reply.notices) :]), Done(final)])

    def _passed_on(self, event: Event) -> Event | None:
        """The end of a request is not the end of the stream."""
        if not isinstance(event, Done) or self._done:
            return event
        self._step, self._to_run = event.reply, deque(self._calls(event.reply))
        return None

    def _next_call(self) -> tuple[Reply, ToolCall] | None:
        if self._step and self._to_run:
            return self._step, self._to_run.popleft()
        if step := self._step:
            self._step = None
            self._go_on(step)
        return None

    def __iter__(self) -> Iterator[Event]:
        try:
            while True:
                shown: Event | None
                if (call := self._next_call()) and self._caller:
                    shown = self._caller.answer(*call)
                elif event := self._last.popleft() if self._last else self._channel.get():
                    shown = self._passed_on(event)
                else:
                    return
                if shown:
                    yield shown
        finally:
            self.cancel()

    def __aiter__(self) -> AsyncIterator[Event]:
        return _AsyncEvents(self._anext, self.cancel)

    async def _anext(self) -> Event:
        shown: Event | None = None
        try:
            while not shown:
                if (call := self._next_call()) and self._caller:
                    shown = await self._caller.aanswer(*call)
                elif event := self._last.popleft() if self._last else await self._channel.aget():
                    shown = self._passed_on(event)
                else:
                    raise StopAsyncIteration
        except BaseException:
            self.cancel()
            raise
        return shown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
        self._channel.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()
        await self._channel.await_finish()

    def __del__(self) -> None:
        if not (self._done or self._outlives_us or self._channel.finished):
            self.cancel()


class _AsyncEvents:
    """Not an async generator: one that is left by `break` is closed only later, when the loop gets round to it."""

    def __init__(self, following: Callable[[], Awaitable[Event]], cancel: Callable[[], None]) -> None:
        self._following, self._cancel = following, cancel

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Event]:
        return self._following()

    def __del__(self) -> None:
        self._cancel()
