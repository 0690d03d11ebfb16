"""One socket to the service, which any thread may use.

Threads of its own do all reading and writing, so that neither an interrupt nor a finalizer can cut a line.
"""

import itertools
import json
import os
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from minicpm_edge.api.remote import wire
from minicpm_edge.api.remote.address import check_private, socket_path
from minicpm_edge.errors import NoServiceError, ServiceError
from minicpm_edge.runtime.threads import THREAD_PREFIX, check_may_wait

# A service answers this at once, whatever its model is doing.
HELLO_SECONDS = 5.0
_STOPPED = "The service has stopped. Start it again with `minicpm-edge service start`."
_FROZEN = "The service does not answer. End it with `minicpm-edge service stop`."
Listener = Callable[[wire.WireMessage], object]


class ServiceConnection:
    def __init__(self) -> None:
        path, self._socket = socket_path(), socket.socket(socket.AF_UNIX)
        try:
            path.lstat()
            check_private(path.parent)
            self._socket.settimeout(HELLO_SECONDS)
            self._socket.connect(str(path))
            self._socket.settimeout(None)
        except (OSError, ServiceError) as cause:
            self._socket.close()
            if isinstance(cause, ServiceError):
                raise
            raise NoServiceError("No service is running. Start one with `minicpm-edge service start`.") from None
        self._process, self._lost, self._loss = os.getpid(), False, _STOPPED
        self._ids, self._listeners = itertools.count(), dict[int, Listener]()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._doubts: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for work in (self._read, self._write, self._watch):
            threading.Thread(target=work, name=f"{THREAD_PREFIX}socket", daemon=True).start()
        try:
            self.build: str = self.call("hello", timeout=HELLO_SECONDS)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        """A forked process has none of the connection's threads, so there it is closed."""
        return not self._lost and self._process == os.getpid()

    def send(self, call: str, listener: Listener | None = None, /, **arguments: Any) -> None:
        """`listener` gets the answers, on the reading thread."""
        number = next(self._ids)
        data = wire.line({"id": number, "call": call, "arguments": arguments})
        self._listeners[number] = listener or (lambda message: None)
        self._outbox.put(data)
        if self._lost:
            self._fail(number)

    def call(
        self, call: str, on_event: Callable[[Any], object] = print, /, timeout: float | None = None, **arguments: Any
    ) -> Any:
        """`on_event` runs on this thread."""
        check_may_wait()
        answers: queue.SimpleQueue[wire.WireMessage] = queue.SimpleQueue()
        self.send(call, answers.put, **arguments)
        try:
            while "event" in (answer := answers.get(timeout=timeout)):
                on_event(wire.to_event(answer["event"]))
        except queue.Empty:
            raise ServiceError(_FROZEN) from None
        if "error" in answer:
            raise wire.to_error(answer["error"])
        return answer["result"]

    def close(self) -> None:
        """Closes the socket once everything that was sent has been written."""
        self._outbox.put(None)
        self._doubts.put(False)

    def check_alive(self) -> None:
        """It returns at once. If the service is frozen, all who wait for it get an error within a few seconds."""
        self._doubts.put(True)

    def _watch(self) -> None:
        answers: queue.SimpleQueue[wire.WireMessage] = queue.SimpleQueue()
        while self._doubts.get():
            self.send("hello", answers.put)
            try:
                answers.get(timeout=HELLO_SECONDS)
            except queue.Empty:
                self._loss = _FROZEN
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                return

    def _deliver(self, number: int, message: wire.WireMessage) -> None:
        if listener := self._listeners.get(number) if "event" in message else self._listeners.pop(number, None):
            listener(message)

    def _fail(self, number: int) -> None:
        self._deliver(number, {"error": wire.from_error(ServiceError(self._loss))})

    def _read(self) -> None:
        try:
            with suppress(OSError, ValueError), self._socket.makefile("rb") as lines:
                for message in map(json.loads, lines):
                    self._deliver(message["id"], message)
        finally:
            self._lost = True
            self.close()
            for number in list(self._listeners):
                self._fail(number)

    def _write(self) -> None:
        with self._socket, suppress(OSError):
            while data := self._outbox.get():
                self._socket.sendall(data)
            self._socket.shutdown(socket.SHUT_RDWR)
