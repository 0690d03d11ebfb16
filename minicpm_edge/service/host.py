"""The service's side of the socket: who may use which session, and the calls that need none."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minicpm_edge.api.remote import wire
from minicpm_edge.api.remote.address import build
from minicpm_edge.errors import ServiceError
from minicpm_edge.events import Progress
from minicpm_edge.options import LOADING
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from minicpm_edge.runtime.session import LocalSession
from minicpm_edge.server.state import ServerState
from minicpm_edge.service.client import ConnectedClient
from minicpm_edge.service.matching import check_identity, check_settings, files_changed

_MAX_LINE_BYTES = 500_000_000
Emit = Callable[[Any], None]


class Host:
    def __init__(self, service: ServerState, options: Mapping[str, Any], about: Mapping[str, Any]) -> None:
        """`options` are those that it loads with, and `about` is for `status`."""
        self._state, self._about, self._build = service, about, build()
        self._options = dict(options)
        self._clients: set[ConnectedClient] = set()
        self._sessions: tuple[LocalSession, LocalSession] | None = None  # one for HTTP clients, and one for the owner

    def ready(self, session: LocalSession) -> None:
        self._sessions = session, session.isolated("owner")

    async def start(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._serve, sock=listener, limit=_MAX_LINE_BYTES)
        self._state.on_close.add(server.close)

    def start_again(self, listener: socket.socket) -> None:
        self._starting = asyncio.create_task(self.start(listener))  # The loop holds a task only weakly.

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """However a client leaves, its work stops."""
        client, tasks = ConnectedClient(self._state), set[asyncio.Task[None]]()
        self._clients.add(client)
        self._state.on_close.add(writer.close)
        try:
            with suppress(OSError, ValueError):
                while line := await reader.readline():
                    tasks.add(task := asyncio.create_task(self._answer(client, json.loads(line), writer)))
                    task.add_done_callback(tasks.discard)
        finally:
            self._state.on_close.discard(writer.close)
            writer.close()
            client.cancel_all()
        await asyncio.gather(*tasks)
        await client.disconnect()
        self._clients.discard(client)

    async def _answer(self, client: ConnectedClient, message: wire.WireMessage, writer: asyncio.StreamWriter) -> None:
        def send(**fields: Any) -> None:
            if not writer.is_closing():
                writer.write(wire.line({"id": message["id"], **fields}))

        def emit(event: Any) -> None:
            send(event=wire.from_event(event))

        try:
            call, arguments = message["call"], message["arguments"]
            own: dict[str, Callable[..., Any]] = {"hello": self._hello, "status": self._status, "delete": self._delete}
            if call == "open":
                send(result=await self._open(client, emit, **arguments))
            elif call in own:
                send(result=await own[call](**arguments))
            else:
                send(result=await client.answer(call, arguments, emit))
        except Exception as error:
            send(error=wire.from_error(error))

    async def _hello(self) -> str:
        return self._build

    async def _status(self) -> dict[str, Any]:
        service, sessions = self._state, self._sessions
        running = min(service.busy, await asyncio.to_thread(sessions[0].running)) if sessions else 0
        return {
            **self._about,
            **service.health(),
            "version": self._build,
            "process": os.getpid(),
            "model": sessions[0].info.model if sessions else self._options.get("model", LOADING["model"].default),
            "memory": asdict(await asyncio.to_thread(sessions[0].memory)) if sessions else None,
            "requests": {"running": running, "waiting": service.busy - running, "served": service.served},
            "files_changed": await asyncio.to_thread(self._files_changed),
            "unloads_in": service.unloads_in,
        }

    def _files_changed(self) -> bool:
        return self._sessions is not None and files_changed(self._options, self._sessions[0])

    async def _delete(self, file: str | None, what: str) -> None:
        """Drops cached contexts.

        `what` is `file` for that chat's, `unsaved` to add those that no saved chat uses, or `all`.
        """

        def should_drop(owner: Owner | None) -> bool:
            return what == "all" or (file in owner.files if owner and owner.files else what == "unsaved")

        if self._sessions:
            private = [client.session for client in self._clients if client.session and client.private]
            for session in self._sessions + tuple(private) if what == "all" else self._sessions[1:]:
                await asyncio.to_thread(session.drop, should_drop, thoroughly=what != "file")

    async def _open(
        self,
        client: ConnectedClient,
        emit: Emit,
        wanted: dict[str, Any] | None,
        prompt_cache: str | None,
        private: bool,
    ) -> dict[str, Any]:
        if wanted is not None:
            check_identity(wanted, self._options)
        shown = None
        while not (self._sessions and self._state.loaded):
            if self._state.closing:
                raise ServiceError("The service has stopped. `minicpm-edge service logs` says why.")
            if (step := self._state.progress) and step != shown:
                emit(shown := step)
            await asyncio.sleep(0.05)
        session = self._sessions[1]
        if wanted is not None:
            await asyncio.to_thread(check_settings, wanted, self._options, session)
        session = session.isolated(secrets.token_hex(8)) if private else session
        client.session, client.private = (
            session.for_connection(CacheFolder(Path(prompt_cache)) if prompt_cache else None),
            private,
        )
        for notice in session.info.notices:
            emit(Progress("notice", notice))
        options = self._options | {"max_context": session.info.max_context}
        return {"info": asdict(session.info), "options": options}
