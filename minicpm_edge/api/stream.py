"""A reply as it is written, for `for` and `async for` alike."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, Self

from minicpm_edge.events import Done, Event, Reply
from minicpm_edge.runtime.channel import Channel

Resolve = Callable[[Awaitable[Any]], Any]
# Runs a reply's tool calls on the consumer's side, and gives the request that follows them, if one does.
FollowUp = Callable[[Reply, Resolve, Callable[[], bool]], Channel | None]


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


class Stream:
    """Yields events, the last of them `Done`. Leaving the loop or dropping the stream cancels the work."""

    def __init__(self, channel: Channel, follow_up: FollowUp | None = None) -> None:
        self._channel, self._follow_up = channel, follow_up
        self._cancelled = self._done = False

    def cancel(self) -> None:
        """Stop within one round or one prefill chunk, and keep the partial reply. Safe from any thread."""
        if not self._done:
            self._cancelled = True
            self._channel.cancel()

    @property
    def reply(self) -> Reply | None:
        """None until the stream has finished. After `cancel`, this waits for the round in flight."""
        if self._cancelled:
            self._channel.wait()
        reply = self._channel.reply
        if reply and self._follow_up and reply.finish_reason == "tool_calls":
            if self._cancelled:
                return replace(reply, finish_reason="cancelled")
            return reply if self._done else None
        return reply

    def _tools_to_run(self, event: Event | None) -> bool:
        return isinstance(event, Done) and event.reply.finish_reason == "tool_calls" and bool(self._follow_up)

    def _run_tools(self, resolve: Resolve) -> bool:
        assert self._follow_up and self._channel.reply
        following = self._follow_up(self._channel.reply, resolve, lambda: self._cancelled)
        if following:
            self._channel = following
            if self._cancelled:
                following.cancel()
        return following is not None

    def _deliver(self, event: Event) -> Event:
        if isinstance(event, Done):
            self._done = True
            return Done(self.reply or event.reply)
        return event

    def __iter__(self) -> Iterator[Event]:
        try:
            while event := self._channel.get():
                if not (self._tools_to_run(event) and self._run_tools(lambda value: asyncio.run(_awaited(value)))):
                    yield self._deliver(event)
        finally:
            self.cancel()

    def __aiter__(self) -> AsyncIterator[Event]:
        return _AsyncEvents(self)

    async def _anext(self) -> Event:
        loop = asyncio.get_running_loop()

        def resolve(value: Awaitable[Any]) -> Any:
            return asyncio.run_coroutine_threadsafe(_awaited(value), loop).result()

        try:
            while event := await self._channel.aget():
                if not (self._tools_to_run(event) and await asyncio.to_thread(self._run_tools, resolve)):
                    return self._deliver(event)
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
        self.cancel()


class _AsyncEvents:
    """Not an async generator: one that is left by `break` is closed only later, when the loop gets round to it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await self._stream._anext()

    def __del__(self) -> None:
        self._stream.cancel()


def collect(stream: Stream) -> Reply:
    return [event.reply for event in stream if isinstance(event, Done)][-1]


async def acollect(stream: Stream) -> Reply:
    return [event.reply async for event in stream if isinstance(event, Done)][-1]
