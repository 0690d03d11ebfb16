"""Running a turn's calls: each is approved, run and kept, for a reader that blocks and for one that awaits alike."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from minicpm_edge.api.turn import Turn
from minicpm_edge.errors import ToolError
from minicpm_edge.events import Reply, ToolCall, ToolResult

# A call's end, with None if it never began; or what to await, and then call, to get further.
Step = ToolResult | None | Awaitable[Callable[[], "Step"]]
_REFUSED = "The user did not allow this call, so it was not run."
_STOPPED = "The call was stopped before it finished. It may have done a part of its work."


class _StoppedError(Exception):
    pass


def _await_here(waiting: Any) -> Any:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(waiting)
    # This thread's loop is blocked by the very call that waits here, as in a notebook.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, waiting).result()


class Caller:
    def __init__(self, turn: Turn) -> None:
        self._turn, self._cancelled = turn, False
        self._interrupt: Callable[[], object] = lambda: None

    def answer(self, reply: Reply, call: ToolCall) -> ToolResult | None:
        step = self._begin(reply, call)
        while inspect.isawaitable(step):
            step = _await_here(step)()
        return step

    async def aanswer(self, reply: Reply, call: ToolCall) -> ToolResult | None:
        """A plain function's result is kept by the thread that ran it, whatever becomes of the task that waits."""
        import asyncio

        step = await asyncio.to_thread(self._begin, reply, call)
        while inspect.isawaitable(step):
            step = await asyncio.to_thread(await step)
        return step

    def cancel(self) -> None:
        """What is awaited stops. A plain function cannot be made to."""
        self._cancelled = True
        with suppress(RuntimeError):  # Its loop has closed.
            self._interrupt()

    def _then(self, work: Callable[[], Any], following: Callable[[Any], Step]) -> Step:
        """`following` gets what `work` returns or raises."""
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        return self._awaited(outcome, following) if inspect.isawaitable(outcome) else following(outcome)

    async def _awaited(self, waiting: Awaitable[Any], following: Callable[[Any], Step]) -> Callable[[], Step]:
        import asyncio

        task, reader = asyncio.ensure_future(waiting), asyncio.current_task()
        self._interrupt = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        if self._cancelled:
            task.cancel()
        try:
            return partial(following, await task)
        except asyncio.CancelledError:
            if reader and reader.cancelling():
                raise
            return partial(following, _StoppedError())
        except Exception as error:
            return partial(following, error)

    def _begin(self, reply: Reply, call: ToolCall) -> Step:
        from minicpm_edge.api.results import error_text, result_text

        def keep(text: str, status: Any) -> ToolResult:
            return ToolResult(call, self._turn.keep(reply, call, text), status)

        def ran(outcome: Any) -> ToolResult:
            if isinstance(outcome, _StoppedError):
                return keep(_STOPPED, "stopped")
            if not isinstance(outcome, Exception):
                try:
                    text = result_text(outcome)
                except Exception as error:  # A generator runs only now.
                    outcome = error
                else:
                    return keep(text, "ok")
            return keep(error_text(outcome), "error")

        def judged(verdict: Any) -> Step:
            if self._cancelled or isinstance(verdict, _StoppedError):
                return None
            if isinstance(verdict, Exception):
                raise verdict
            if isinstance(verdict, str) or not verdict:
                return keep(result_text(verdict or _REFUSED), "refused")
            return self._then(partial(tool.run, call.arguments), ran)

        if self._cancelled:
            return None
        try:
            tool = self._turn.tool_for(call)
        except ToolError as error:
            return ran(error)
        return self._then(partial(self._turn.approve, call), judged) if self._turn.approve else judged(True)
