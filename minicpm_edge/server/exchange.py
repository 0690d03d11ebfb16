"""One HTTP request, from its body to its last byte.

However it ends, its work stops and its places in the queue are freed.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from minicpm_edge import (
    ContextError,
    Done,
    Error,
    Event,
    ModelError,
    Notice,
    Prefill,
    Reasoning,
    Reply,
    Stream,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
)
from minicpm_edge.server.dialects.base import Dialect
from minicpm_edge.server.log import note, outcome
from minicpm_edge.server.refusal import RefusalError, json_response, without_quotations

KEEP_ALIVE_SECONDS = 5.0
# If a request is still waiting after this long, its stream begins anyway, so that the client does not time out.
_PATIENCE_SECONDS = 1.0
_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class _GoneError(Exception):
    pass


class Exchange:
    """It is its own ASGI response, because Starlette notices a client that disconnects only while a response is
    streaming.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._state = dialect, dialect.state
        self._news: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue()
        self._streams: list[Stream] = []
        self._replies: dict[int, Reply] = {}
        self._streaming = False
        self._notices: dict[str, None] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect, state = self._dialect, self._state
        tasks = [asyncio.create_task(self._watch_client(receive))]
        state.on_close.add(self._shut_down)
        try:
            state.begin_requests(len(dialect.asks), dialect.keep_alive_seconds)
            tasks.append(asyncio.create_task(self._work()))
            replies = await self._relay(send)
            if self._streaming:
                await self._send(send, dialect.closing(replies), last=True)
            else:
                list(dialect.closing(replies))
                await json_response(dialect.whole(replies))(scope, receive, send)
            note(scope, outcome(replies))
        except _GoneError:
            note(scope, "dropped by its client")
        except Exception as error:
            state.failed_last |= isinstance(error, ModelError)
            refusal = RefusalError.of(error)
            if self._streaming:
                await self._send(send, dialect.failure(refusal), last=True)
                note(scope, f"failed with {refusal.status}: {refusal.reason}")
            else:
                await refusal.response(dialect.path)(scope, receive, send)
        finally:
            for notice in self._notices:
                note(scope, without_quotations(notice)[:500])
            state.on_close.discard(self._shut_down)
            for task in tasks:
                task.cancel()

    def _end(self, reason: Exception) -> None:
        """The work stops now, even while a slow reader holds up the sending."""
        self._news.put_nowait(reason)
        for stream in self._streams:
            stream.cancel()

    def _shut_down(self) -> None:
        self._end(self._state.unavailable())

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end(_GoneError())

    async def _work(self) -> None:
        """The request stops counting against the queue when the engine is done, even if the client has not read
        everything.
        """
        asks = self._dialect.asks
        try:
            engine = self._state.engine
            if len(asks) > 1:
                await run_in_threadpool(self._check_fit)
            # Checking a request may compile its grammar. A stream that nobody takes cancels itself.
            self._streams = await run_in_threadpool(lambda: [engine.stream(ask.prompt, **ask.options) for ask in asks])
            await asyncio.gather(*(self._pump(index, stream) for index, stream in enumerate(self._streams)))
        except Exception as error:
            self._end(
                error if isinstance(error, Error | RefusalError) else ModelError(f"The request failed ({error!r}).")
            )
        finally:
            for stream in self._streams:
                stream.cancel()
            self._state.end_requests(len(asks))

    async def _pump(self, index: int, stream: Stream) -> None:
        called, hides_reasoning = False, self._dialect.asked.get("hides_reasoning")
        is_layout = self._dialect.asks[index].options.get("think")  # the newlines that follow the reasoning
        async for event in stream:
            self._state.note_resident()
            if isinstance(event, Notice):
                self._notices[event.text] = None
            if isinstance(event, TokenLogprob) and (is_layout := is_layout and not event.text.strip("\n")):
                continue
            if isinstance(event, Notice) or (hides_reasoning and isinstance(event, Reasoning)):
                continue
            if hides_reasoning and isinstance(event, Done):
                event = Done(replace(event.reply, reasoning=""))
            if self._dialect.one_call and isinstance(event, Done):
                event = Done(replace(event.reply, tool_calls=event.reply.tool_calls[:1]))
            if isinstance(event, Done) and event.reply.finish_reason == "cancelled":
                raise self._state.unavailable()
            if not (self._dialect.one_call and called and isinstance(event, ToolCall | ToolCallDelta)):
                self._news.put_nowait((index, event))
            called |= isinstance(event, ToolCall)

    def _check_fit(self) -> int:
        """Raises if a prompt is too long, and returns the last prompt's length."""
        engine, tokens = self._state.engine, 0
        asks = [ask for ask in self._dialect.asks if not ask.options.get("truncate")]
        for ask in {id(ask.prompt): ask for ask in asks}.values():
            if (tokens := engine.count_tokens(ask.prompt, **ask.options)) >= engine.info.max_context:
                raise ContextError(
                    f"It has {tokens:,} tokens, and the context holds {engine.info.max_context:,}. Shorten it.",
                    prompt_tokens=tokens,
                    max_context=engine.info.max_context,
                )
        return tokens

    async def _relay(self, send: Send) -> list[Reply]:
        dialect, loop = self._dialect, asyncio.get_running_loop()
        due = loop.time() + _PATIENCE_SECONDS
        while len(self._replies) < len(dialect.asks):
            news = await self._next_news(due - loop.time() if dialect.streamed else None)
            frames = self._translate(news[:1])
            if dialect.streamed and not self._streaming:
                if not news:  # A prompt that does not fit must be refused before its stream starts.
                    self._translate([(0, Prefill(0, await run_in_threadpool(self._check_fit)))])
                await send(
                    {
                        "type": "http.response.start",
                        "status": 200,
                        "headers": [(b"content-type", dialect.media_type.encode()), *_HEADERS],
                    }
                )
                self._streaming, frames = True, [*dialect.opening(), *frames]
            frames += self._translate(news[1:])
            if self._streaming and (frames or loop.time() >= due):
                await self._send(send, frames or dialect.keep_alive())
                due = loop.time() + KEEP_ALIVE_SECONDS
        return [reply for _, reply in sorted(self._replies.items())]

    async def _next_news(self, seconds: float | None) -> list[Any]:
        """All the events that have arrived. An error is held back until the events before it have been sent."""
        try:
            async with asyncio.timeout(seconds):
                news = [await self._news.get()]
        except TimeoutError:
            return []
        while not self._news.empty() and not isinstance(news[-1], Exception):
            news.append(self._news.get_nowait())
        if isinstance(news[-1], Exception):
            if len(news) == 1:
                raise news[-1]
            while not self._news.empty():
                self._news.get_nowait()
            self._news.put_nowait(news.pop())
        return news

    def _translate(self, news: list[tuple[int, Event]]) -> list[str]:
        self._replies |= {index: event.reply for index, event in news if isinstance(event, Done)}
        return [frame for index, event in news for frame in self._dialect.event(index, event)]

    @staticmethod
    async def _send(send: Send, frames: Iterable[str], last: bool = False) -> None:
        await send({"type": "http.response.body", "body": "".join(frames).encode(), "more_body": not last})
