"""A process or an address that has tools. It is started again after a call that hung, was stopped, or killed it."""

import asyncio
import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing
from functools import cache
from typing import IO, Any, NamedTuple, TypeVar

from minicpm_edge.errors import InputError, ToolError
from minicpm_edge.text.declarations import Schema, tool_schemas
from minicpm_edge.toolsets.lifeline import Lifeline

T = TypeVar("T")
# A server's first start may include its download, as with npx.
_LEAST_START_SECONDS = 60
_LOG_TAIL_BYTES = 400


class Connection(NamedTuple):
    declarations: list[Any]
    # Raises ToolError where the tool has failed, and anything else where the connection has.
    call: Callable[[str, Mapping[str, Any]], Awaitable[str]]


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Connections outlive any loop of the caller's, who may have none."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tools", daemon=True).start()
    return loop


def _posted(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (str(error).partition("\n")[0] or type(error).__name__).rstrip(".")[:300]


class ServedTool:
    def __init__(self, server: "ToolServer", declaration: Schema) -> None:
        self._server, self._declaration = server, declaration
        self.name: str = declaration["function"]["name"]
        self.server = server.name

    @property
    def declaration(self) -> Schema:
        return self._declaration | {"function": self._declaration["function"] | {"name": self.name}}

    async def run(self, arguments: Mapping[str, Any]) -> str:
        return await asyncio.wrap_future(_posted(self._server.call(self._declaration["function"]["name"], arguments)))

    def __repr__(self) -> str:
        return f"<tool {self.name} of {self.server}>"


class ToolServer(ABC):
    def __init__(self, name: str, title: str, timeout: float) -> None:
        self.name, self._title, self._timeout = name, title, timeout
        self.tools: list[ServedTool] = []
        self.notices: list[str] = []
        self._lifeline, self._turn, self._closed = Lifeline(), asyncio.Lock(), False
        self._holder: asyncio.Task[None] | None = None
        self._connection: Connection | None = None
        self._log: IO[str] | None = None

    @abstractmethod
    async def connect(self, stack: AsyncExitStack, lifeline: Lifeline, log: IO[str]) -> Connection:
        """What it opens goes on the stack. A child is tied to the lifeline, and has the log as its stderr."""

    def start(self) -> Future[None]:
        return _posted(self._start())

    def close(self) -> Future[None]:
        self._closed = True
        return _posted(self._disconnect(at_once=self._turn.locked()))

    async def _start(self) -> None:
        async with self._turn:
            connection = await self._connected()
        for declared in connection.declarations:
            try:
                (declaration,) = tool_schemas([declared]).values()
                self.tools.append(ServedTool(self, declaration))
            except InputError as error:
                self.notices.append(f"A tool of {self.name} is left out. {error}")

    def _last_words(self) -> str:
        if not self._log or self._log.closed:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES)).decode(errors="replace")
        return f" Its last output was: {' '.join(tail.split())}" if tail.strip() else ""

    async def _hold(self, ready: "asyncio.Future[Connection]", log: IO[str]) -> None:
        """The MCP client must be left by the task that entered it, so one task holds it until that is cancelled."""
        try:
            async with AsyncExitStack() as stack:
                connection = await self.connect(stack, self._lifeline, log)
                if not ready.done():
                    ready.set_result(connection)
                await asyncio.Event().wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            ready.cancel()
            self._lifeline.cut()

    async def _connected(self) -> Connection:
        if self._connection and self._holder and not self._holder.done():
            return self._connection
        await self._disconnect(at_once=True)
        if self._closed:
            raise ToolError(f"{self._title} has been closed, so the call was not run.")
        ready, seconds = asyncio.Future[Connection](), max(self._timeout, _LEAST_START_SECONDS)
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115  (It is closed with the connection.)
        self._holder = asyncio.create_task(self._hold(ready, self._log))
        try:
            self._connection = await asyncio.wait_for(ready, seconds)
        except Exception as cause:
            why = f"it gave no answer in {seconds:g} seconds" if isinstance(cause, TimeoutError) else _reason(cause)
            told = f"{self._title} could not start: {why}.{self._last_words()}"
            await self._disconnect(at_once=True)
            raise ToolError(told) from None
        return self._connection

    async def _disconnect(self, at_once: bool) -> None:
        self._connection = None
        if at_once:
            self._lifeline.cut()
        if self._holder and self._log:
            with closing(self._log):
                if not self._holder.cancelling():
                    self._holder.cancel()
                await asyncio.wait([self._holder])

    async def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """One at a time, since the only sure way to stop a call is to end its process."""
        async with self._turn:
            connection = await self._connected()
            try:
                async with asyncio.timeout(self._timeout):
                    return await connection.call(name, arguments)
            except ToolError:
                raise
            except BaseException as cause:
                words = self._last_words()
                await self._disconnect(at_once=True)
                if not isinstance(cause, Exception):
                    raise
                what = f"gave no result in {self._timeout:g} seconds, and was stopped"
                if not isinstance(cause, TimeoutError):
                    what = f"ended with no result ({_reason(cause)})"
                raise ToolError(f"Error: {name} {what}. It may have done a part of its work.{words}") from None
