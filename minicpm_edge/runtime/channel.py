"""The events of one request on their way from the MLX thread, which never waits, to a consumer, who may."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from minicpm_edge.events import Done, Event, Reply, Stats


class Channel:
    def __init__(self, on_reply: Callable[[Reply], None] = lambda reply: None) -> None:
        self._on_reply = on_reply
        self._changed = threading.Condition()
        self._events: deque[Event] = deque()
        self._wakers: list[Callable[[], object]] = []
        self._started = False
        self.cancelled = self.finished = False
        self.reply: Reply | None = None
        self.error: BaseException | None = None

    def start(self) -> bool:
        """Claim the request for the MLX thread, unless it was cancelled while it waited."""
        with self._changed:
            self._started = True
            return not self.finished

    def put(self, event: Event) -> None:
        with self._changed:
            self._events.append(event)
            self._wake()

    def finish(self, outcome: Reply | BaseException) -> None:
        with self._changed:
            if self.finished:
                return
            if isinstance(outcome, Reply):
                self._on_reply(outcome)
                self.reply = outcome
                self._events.append(Done(outcome))
            else:
                self.error = outcome
            self.finished = True
            self._wake()

    def cancel(self) -> None:
        with self._changed:
            self.cancelled = True
            if not self._started:
                self.finish(
                    Reply(
                        text="",
                        reasoning="",
                        tool_calls=[],
                        tokens=[],
                        finish_reason="cancelled",
                        stats=Stats(),
                        notices=[],
                    )
                )

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._wakers:
            with suppress(RuntimeError):  # The consumer's event loop has closed.
                self._wakers.pop()()

    def get(self) -> Event | None:
        """The next event, or None after the last."""
        with self._changed:
            self._changed.wait_for(lambda: self._events or self.finished)
            if self._events:
                return self._events.popleft()
        if self.error:
            raise self.error
        return None

    async def aget(self) -> Event | None:
        await self._until(lambda: bool(self._events) or self.finished)
        return self.get()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.finished)

    async def await_finish(self) -> None:
        await self._until(lambda: self.finished)

    async def _until(self, ready: Callable[[], bool]) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        while True:
            with self._changed:
                if ready():
                    return
                changed.clear()
                self._wakers.append(lambda: loop.call_soon_threadsafe(changed.set))
            await changed.wait()
