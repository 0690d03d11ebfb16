"""Carries one request's events from the MLX thread, which never waits, to a consumer, which may.

Only the engine's threads finish a channel, and no lock is taken. So an interrupt cannot leave a channel half finished.
"""

import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from minicpm_edge.errors import Error
from minicpm_edge.events import Done, Event, Reply, Stats
from minicpm_edge.runtime.threads import TEXT_THREAD, Process, check_may_wait, check_not_forked
from minicpm_edge.text.prompt.window import Window


def cancelled_reply() -> Reply:
    return Reply(text="", reasoning="", tool_calls=[], tokens=[], finish_reason="cancelled", stats=Stats(), notices=[])


class Channel:
    def __init__(self, on_reply: Callable[[Reply], None] = lambda reply: None) -> None:
        self._on_reply = on_reply
        self._events: deque[Event] = deque()
        self._wakers: deque[Callable[[], object]] = deque()
        self._last: list[Event] = []
        self._cancelled = False
        self.handed_over = False  # whether the MLX thread has the request, and must finish the channel
        self.on_cancel: Callable[[], object] = lambda: None  # tells the service, which cannot see `cancelled`
        self.window: Window | None = None  # where the request cut its chat. It is set before the reply arrives
        self.finished = False
        self.reply: Reply | None = None
        self.error: BaseException | None = None

    @property
    def cancelled(self) -> bool:
        return self._cancelled or Process.exiting

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._wake()

    def finish(self, outcome: Reply | BaseException) -> None:
        if self.finished:
            return
        if isinstance(outcome, Reply):
            self._on_reply(outcome)
            self.reply = outcome
        else:
            self.error = outcome
        self._on_reply = lambda reply: None
        # Whoever sees `Done` may start the next turn at once, so `Done` is handed out only once `finished` is set.
        self._last = [Done(outcome)] if isinstance(outcome, Reply) else []
        self.finished = True
        self._wake()

    def cancel(self) -> None:
        self._cancelled = True
        if not self.finished:
            self.on_cancel()
        if not (self.finished or self.handed_over):
            with suppress(Error):  # The process is exiting, or is a fork.
                TEXT_THREAD.post(lambda: None if self.handed_over else self.finish(cancelled_reply()))

    def _wake(self) -> None:
        for _ in range(len(self._wakers)):
            with suppress(RuntimeError, IndexError):  # The consumer's event loop has closed.
                self._wakers.popleft()()

    def _has_news(self) -> bool:
        return bool(self._events) or self.finished

    def get(self) -> Event | None:
        """The next event, or None after the last."""
        self._until(self._has_news)
        if self._events:
            return self._events.popleft()
        if self.error:
            raise self.error
        return self._last.pop() if self._last else None

    async def aget(self) -> Event | None:
        await self._auntil(self._has_news)
        return self.get()

    def wait(self) -> None:
        self._until(lambda: self.finished)

    async def await_finish(self) -> None:
        await self._auntil(lambda: self.finished)

    def _until(self, ready: Callable[[], bool]) -> None:
        changed: queue.SimpleQueue[None] = queue.SimpleQueue()
        while not ready():
            check_may_wait()
            self._wakers.append(lambda: changed.put(None))
            if not ready():
                changed.get()

    async def _auntil(self, ready: Callable[[], bool]) -> None:
        import asyncio  # It would add 40 ms to every command's start.

        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        while not ready():
            check_not_forked()
            changed.clear()
            self._wakers.append(lambda: loop.call_soon_threadsafe(changed.set))
            if not ready():
                await changed.wait()
