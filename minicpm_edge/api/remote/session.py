"""A session whose model is in the service. Each method is a call over the socket."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from minicpm_edge.api.remote import wire
from minicpm_edge.api.remote.address import build, is_our_build
from minicpm_edge.api.remote.connection import ServiceConnection
from minicpm_edge.errors import CLOSED, Error, ServiceError
from minicpm_edge.events import Memory, ModelInfo, Progress
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from minicpm_edge.runtime.threads import Process, on_a_worker
from minicpm_edge.text.prompt.inputs import Prompt
from minicpm_edge.text.prompt.messages import Message
from minicpm_edge.text.prompt.window import Window


class _RemoteRequest(NamedTuple):
    name: str  # the service holds the checked request under this name
    prefix: str
    tools: list[str]


class RemoteSession:
    def __init__(
        self,
        wanted: Mapping[str, Any] | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        private: bool = False,
        report: Callable[[Progress], object] = lambda step: None,
    ) -> None:
        """The service must match the load options in `wanted`.

        A `private` session leaves nothing cached in the service.
        """
        self._opening: dict[str, Any] = {
            "wanted": wanted,
            "prompt_cache": prompt_cache and os.fspath(prompt_cache),
            "private": private,
        }
        self._running: set[Channel] = set()
        self._closed, self._reopening = False, threading.RLock()
        self._open(report)

    def _open(self, report: Callable[[Progress], object]) -> None:
        connection = ServiceConnection()
        try:
            if not is_our_build(connection.build):
                raise ServiceError(
                    f"The service is version {connection.build}, and this is {build()}. "
                    "Replace it with `minicpm-edge service start`."
                )
            opened = connection.call("open", report, **self._opening)
        except BaseException:
            connection.close()
            raise
        self.info = ModelInfo(**opened["info"] | {"notices": tuple(opened["info"]["notices"])})
        # Should the service be started again, it must have the same model.
        self._opening["wanted"] = opened["options"]
        self._connection = connection
        weakref.finalize(self, connection.close)

    def _call(self, call: str, **arguments: Any) -> Any:
        if self._closed:
            raise Error(CLOSED)
        if not self._connection.is_open:
            with self._reopening:
                if not self._connection.is_open:
                    self._open(lambda step: None)
        return self._connection.call(call, **arguments)

    def check(self, prompt: Prompt, options: Mapping[str, Any], owner: Owner | None = None) -> _RemoteRequest:
        name = secrets.token_hex(8)
        checked = self._call("check", name=name, owner=owner and asdict(owner), **wire.from_request(prompt, options))
        return _RemoteRequest(name, checked["prefix"], checked["tools"])

    def submit(self, request: _RemoteRequest, channel: Channel, writes: bool = True) -> Channel:
        connection = self._connection

        def listen(message: wire.WireMessage) -> None:
            """This closure refers to the session, which therefore stays connected until its last reply ends."""
            if "event" in message:
                channel.put(wire.to_event(message["event"]))
                return
            if "result" in message and (window := message["result"]["window"]):
                channel.window = Window(*window)
            channel.finish(
                wire.to_error(message["error"]) if "error" in message else wire.to_reply(message["result"]["reply"])
            )
            self._running.discard(channel)

        def cancel() -> None:
            connection.send("cancel", name=request.name)
            connection.check_alive()

        self._running.add(channel)
        connection.send("submit", listen, name=request.name, writes=writes)
        channel.handed_over, channel.on_cancel = True, cancel
        if channel.cancelled or self._closed:
            channel.cancel()
        return channel

    def count(self, prompt: Prompt, options: Mapping[str, Any]) -> int:
        return int(self._call("count", **wire.from_request(prompt, options)))

    def tokenize(self, text: str) -> list[int]:
        return list(self._call("tokenize", text=text))

    def detokenize(self, ids: list[int]) -> str:
        return str(self._call("detokenize", ids=ids))

    def reply_ids(self, messages: list[Message]) -> dict[str, list[Any]]:
        return dict(self._if_connected("reply_ids", messages=messages) or {})

    def restore_reply_ids(self, messages: list[Message], saved: Any) -> None:
        self._if_connected("restore_reply_ids", messages=messages, saved=saved)

    def link(self, owner: Owner) -> None:
        self._if_connected("link", owner=asdict(owner))

    def forget(self, owner: Owner) -> None:
        if self._if_connected("forget", owner=asdict(owner)) is None and (folder := self._opening["prompt_cache"]):
            CacheFolder(Path(folder)).forget_chat(owner.name, owner.files)

    def _if_connected(self, call: str, **arguments: Any) -> Any:
        """A chat must be saved, and forgotten, even when the service has gone."""
        with suppress(ServiceError):
            return self._connection.call(call, **arguments) if self._connection.is_open else None
        return None

    def memory(self) -> Memory:
        return Memory(0, 0) if self._closed else Memory(**self._call("memory"))

    def unload(self) -> None:
        self._if_connected("unload")

    def close(self) -> None:
        """The model stays loaded for the service's other clients."""
        self._closed, running = True, list(self._running)
        for channel in running:
            channel.cancel()
        if self._connection.is_open and not (Process.exiting or on_a_worker()):
            for channel in running:
                channel.wait()
        self._connection.close()
