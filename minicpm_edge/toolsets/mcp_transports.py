"""The ways to reach an MCP server. Each repairs a text that was cut inside a surrogate pair, as JavaScript cuts."""

import asyncio
import ipaddress
import json
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

# An escaped backslash, a whole pair, or else half of one.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


def _repaired(data: bytes) -> bytes:
    """The client's parser would refuse the whole message."""
    return _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)


@asynccontextmanager
async def over_pipes(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> AsyncIterator[Any]:
    """In place of the package's stdio transport, which starts and kills the process in its own way."""
    to_client, received = anyio.create_memory_object_stream[SessionMessage](0)
    to_send, from_client = anyio.create_memory_object_stream[SessionMessage](0)

    async def read() -> None:
        with to_client, suppress(anyio.BrokenResourceError):
            async for line in reader:
                with suppress(ValueError, RecursionError):  # Servers print banners too.
                    message = json.loads(_repaired(line).decode(errors="replace"), strict=False)
                    await to_client.send(SessionMessage(types.jsonrpc_message_adapter.validate_python(message)))

    async def write() -> None:
        with from_client:
            async for sent in from_client:
                writer.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    tasks = [asyncio.create_task(read()), asyncio.create_task(write())]
    try:
        with received, to_send:
            yield received, to_send
    finally:
        for task in tasks:
            task.cancel()


class _RepairedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for chunk in self._stream:
            if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:  # No escape spans two lines.
                yield _repaired(bytes(held + chunk[:end]))
                held.clear()
            held += chunk[end:]
        yield _repaired(bytes(held))

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _repair(response: httpx2.Response) -> None:
    response.stream = _RepairedStream(response.stream)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return f".{host}".rstrip(".").endswith(".localhost")


def _http_client(url: str, headers: Mapping[str, str]) -> httpx2.AsyncClient:
    """A proxy cannot reach this machine's loopback, and must not get the headers that are meant for it."""
    direct = httpx2.AsyncHTTPTransport() if _is_loopback(httpx2.URL(url).host) else None
    return httpx2.AsyncClient(
        headers={**headers, "Accept-Encoding": "identity"},
        timeout=None,
        transport=direct,
        event_hooks={"response": [_repair]},
    )


@asynccontextmanager
async def over_http(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    async with _http_client(url, headers) as http, streamable_http_client(url, http_client=http) as streams:
        yield streams


def over_sse(url: str, headers: Mapping[str, str]) -> Any:
    return sse_client(url, httpx_client_factory=lambda *_, **__: _http_client(url, headers))
