"""A reply as it is written, for `for` and `async for` alike."""

import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from minicpm_edge.api.turn import Turn
from minicpm_edge.events import Done, Event, Notice, Reply, ToolCall
from minicpm_edge.runtime.channel import Channel


async def _outcome(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except Exception as error:
        return error


def _await_here(result: Awaitable[Any]) -> Any:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(_outcome(result))
    # This thread's loop is blocked by the very call that waits here, as in a notebook.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, _outcome(result)).result()


class Stream:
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
        self._last: deque[Event] = deque()
        self._cancelled = self._done = False

    def cancel(self) -> None:
        """Stop within one pass, and keep the partial reply. Safe from any thread."""
        if not self._done:
            self._cancelled = True
            self._channel.cancel()

    @property
    def reply(self) -> Reply | None:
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

    def _run(self, reply: Reply, call: ToolCall) -> Awaitable[Any] | None:
        """A plain function's result is kept by the thread that ran it, whatever becomes of the one that waits."""
        assert self._turn
        if not self._cancelled:
            if inspect.isawaitable(result := self._turn.run(call)):
                return result
            self._turn.keep(reply, call, result)
        return None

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

    def __iter__(self) -> Iterator[Event]:
        try:
            while event := self._last.popleft() if self._last else self._channel.get():
                if self._done or not isinstance(event, Done):
                    yield event
                    continue
                for call in self._calls(event.reply):
                    if (pending := self._run(event.reply, call)) and self._turn:
                        self._turn.keep(event.reply, call, _await_here(pending))
                self._go_on(event.reply)
        finally:
            self.cancel()

    def __aiter__(self) -> AsyncIterator[Event]:
        return _AsyncEvents(self._anext, self.cancel)

    async def _anext(self) -> Event:
        import asyncio

        try:
            while event := self._last.popleft() if self._last else await self._channel.aget():
                if self._done or not isinstance(event, Done):
                    return event
                for call in self._calls(event.reply):
                    if (pending := await asyncio.to_thread(self._run, event.reply, call)) and self._turn:
                        self._turn.keep(event.reply, call, await _outcome(pending))
                self._go_on(event.reply)
        except BaseException:
            self.cancel()
            raise
        raise StopAsyncIteration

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
        if not (self._done or self._outlives_us):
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


def collect(stream: Stream) -> Reply:
    return [event.reply for event in stream if isinstance(event, Done)][-1]


async def acollect(stream: Stream) -> Reply:
    return [event.reply async for event in stream if isinstance(event, Done)][-1]
