"""Carries out the steps of a tool loop, for a reader that blocks and for one that awaits."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from minicpm_edge.api.tool_loop import Approve, Ask, Flow, Run, Step, StoppedError
from minicpm_edge.events import Done, Event, ToolResult


class Driver:
    """Its first request starts at once. Once it is cancelled, it starts nothing more."""

    def __init__(self, flow: Flow) -> None:
        first = next(flow)
        assert isinstance(first, Ask)
        self._flow, self.channel, self.cancelled = flow, first.channel, False
        self._step: Step | None = first  # None while the flow is busy, and after its end
        self._is_shown = False  # whether the reader has had the `ToolResult` that is the current step
        self._interrupt: Callable[[], object] = lambda: None

    def next_event(self) -> Event | None:
        """None after the last. A request's own `Done` is not passed on."""
        while step := self._take():
            if isinstance(step, ToolResult):
                return step
            if isinstance(step, Ask):
                if not isinstance(event := step.channel.get(), Done):
                    return event
                self._resume(step, event.reply)
            elif waiting := self._call(step):
                self._resume(step, _await_here(self._outcome_of(waiting)))
        return None

    async def anext_event(self) -> Event | None:
        """Plain functions run on a worker thread, which records the result even if the awaiting task is cancelled."""
        import asyncio

        while step := self._take():
            if isinstance(step, ToolResult):
                return step
            if isinstance(step, Ask):
                if not isinstance(event := await step.channel.aget(), Done):
                    return event
                self._resume(step, event.reply)
            elif waiting := await asyncio.to_thread(self._call, step):
                await asyncio.to_thread(self._resume, step, await self._outcome_of(waiting))
        return None

    def cancel(self) -> None:
        """It stops the request, or the async function, that is running. A plain function cannot be stopped."""
        self.cancelled = True
        self.channel.cancel()
        with suppress(RuntimeError):  # Its event loop has closed.
            self._interrupt()

    def _take(self) -> Step | None:
        if self._is_shown and self._step:
            # Only now, so that a reader who cancels on seeing a result prevents the next call or request.
            self._resume(self._step, None)
        step = self._step
        self._is_shown = isinstance(step, ToolResult)
        if isinstance(step, Approve | Run):
            self._step = None
        return step

    def _call(self, step: Approve | Run) -> Awaitable[Any] | None:
        """Calls the step's function and resumes the flow, unless the function returns something to await."""
        if self.cancelled:
            return None
        try:
            outcome = step.function()
        except Exception as error:
            outcome = error
        if inspect.isawaitable(outcome):
            return outcome
        self._resume(step, outcome)
        return None

    def _resume(self, finished: Step, outcome: Any) -> None:
        self._step = None
        # A tool that has run must get its result into the history, even in a turn that is cancelled.
        if (self.cancelled or isinstance(outcome, StoppedError)) and not isinstance(finished, Run):
            return
        with suppress(StopIteration):
            self._step = self._flow.throw(outcome) if isinstance(outcome, Exception) else self._flow.send(outcome)
        if isinstance(self._step, Ask):
            self.channel = self._step.channel
            if self.cancelled:
                self.channel.cancel()

    async def _outcome_of(self, waiting: Awaitable[Any]) -> Any:
        """Its value, or the exception that it raised."""
        import asyncio

        task, reader = asyncio.ensure_future(waiting), asyncio.current_task()
        self._interrupt = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        if self.cancelled:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            if reader and reader.cancelling():
                raise
            return StoppedError()
        except Exception as error:
            return error


def _await_here(waiting: Any) -> Any:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(waiting)
    # This thread's event loop is blocked by the very call that waits here, as in a notebook.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, waiting).result()
