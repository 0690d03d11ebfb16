"""The socket, and uvicorn on it."""

import asyncio
import errno
import ipaddress
import resource
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import uvicorn

from minicpm_edge import Engine, InputError
from minicpm_edge.server.app import build_app
from minicpm_edge.server.guards import Guards
from minicpm_edge.server.state import ServerState

_GRACE_SECONDS, _TICKS_A_SECOND = 2, 10
SILENT_SECONDS = 5.0
# A Mac starts a process with 256, and allows this many.
_DESCRIPTORS = 10240


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0]
        )
        listener = socket.create_server(address[:2], family=family, backlog=512)
    except (OSError, UnicodeError) as cause:
        if getattr(cause, "errno", None) == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} on {host} is in use. Stop what is using it, or pass another --port."
            ) from None
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it, and tokens are small.
    return listener


def _url_of(listener: socket.socket, api_key: str | None) -> tuple[str, bool]:
    """The listener's URL, and whether it is on loopback."""
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if not (address.is_loopback or api_key):
        raise InputError(
            f"Anyone who can reach {host} could use the model, so it needs a key. "
            "Set MINICPM_EDGE_API_KEY, or pass --api-key."
        )
    shown = "127.0.0.1" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    return f"http://{shown}:{port}", address.is_loopback


class Server(uvicorn.Server):
    def __init__(
        self, listener: socket.socket | None, state: ServerState, origins: Sequence[str], api_key: str | None
    ) -> None:
        """With no listener it opens no port, and only runs what is added to `on_start` and `each_second`."""
        self.url: str | None
        self.url, on_loopback = _url_of(listener, api_key) if listener else (None, True)
        app = build_app(state, Guards(on_loopback, origins, api_key))
        quiet: dict[str, Any] = {
            "log_config": None,
            "log_level": "critical",
            "access_log": False,
            "proxy_headers": False,
        }
        super().__init__(
            uvicorn.Config(app, lifespan="off", ws="none", timeout_graceful_shutdown=_GRACE_SECONDS, **quiet)
        )
        self._listener, self._state = listener, state
        # When each connection began to wait, by the connection and its last request.
        self._silent: dict[tuple[Any, Any], float] = {}
        self._complained_at = 0.0
        self.on_start: list[Callable[[], Awaitable[None]]] = []
        self.each_second: list[Callable[[], object]] = []
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve_until_stopped(self) -> None:
        # The MLX thread needs the interpreter several times a round, and by default waits 5 ms for it each time.
        sys.setswitchinterval(0.0002)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        self.run([self._listener] if self._listener else [])

    async def on_tick(self, counter: int) -> bool:
        """uvicorn would wait for ever for a request that never comes, and each wait holds a descriptor."""
        now, connections = time.monotonic(), list[Any](self.server_state.connections)
        waiting = [(each, each.cycle) for each in connections if not each.cycle or each.cycle.response_complete]
        self._silent = {key: self._silent.get(key, now) for key in waiting}
        for (connection, _), since in self._silent.items():
            if now - since > SILENT_SECONDS:
                connection.transport.close()
        for work in self.each_second if counter % _TICKS_A_SECOND == 0 else ():
            work()
        return await super().on_tick(counter)

    def stop(self) -> None:
        """From any thread."""
        self.should_exit = True

    def _log_failure(self, loop: asyncio.AbstractEventLoop, failure: dict[str, Any]) -> None:
        """asyncio reports each connection that it has no descriptor for, thousands of times a second."""
        if time.monotonic() - self._complained_at > SILENT_SECONDS:
            self._complained_at = time.monotonic()
            self._state.log(f"{failure['message']}: {failure.get('exception')!r}")

    def ready(self, engine: Engine) -> None:
        """From any thread."""
        self._state.loaded = engine
        if self._loop:
            with suppress(RuntimeError):  # It has stopped.
                self._loop.call_soon_threadsafe(self._state.end_requests, 0)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(self._log_failure)
        self._state.end_requests(0)  # It is idle from the start.
        await super().startup(sockets)
        for start in self.on_start:
            await start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._state.close()
        await super().shutdown(sockets)
