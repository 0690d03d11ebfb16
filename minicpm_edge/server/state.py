"""The engine as the server shares it: whether it is ready, how much is asked of it, and when it may unload."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from minicpm_edge import Engine, Error, Progress
from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.options import overridden
from minicpm_edge.server.awake import Awake
from minicpm_edge.server.refusal import RefusalError


@dataclass
class ServerState:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    served_name: str | None = None
    capacity: int = 72  # requests, running and waiting
    idle_seconds: float | None = None  # None, or a negative number, means never unload
    log: Callable[[str], None] = lambda line: None
    logs_prompts: bool = False
    waits_for_load: bool = False  # or else a request that comes too early is refused
    is_downloaded: Callable[[str], bool] = lambda name: False
    loaded: Engine | None = None
    progress: Progress | None = None  # of the first load
    closing: bool = False
    failed_last: bool = False  # the model failed in the last request
    on_close: set[Callable[[], None]] = field(default_factory=set)
    busy: int = 0
    busy_for_owner: int = 0  # the part of `busy` that came through the socket, which has no limit
    served: int = 0
    resident: bool = True
    _keep_alive: float | None = None  # the latest request's own `idle_seconds`
    _unloading: asyncio.TimerHandle | None = None
    _awake: Awake = field(default_factory=Awake)

    @property
    def engine(self) -> Engine:
        if self.closing or not self.loaded:
            raise self.unavailable()
        return self.loaded

    def unavailable(self) -> RefusalError:
        return RefusalError(
            "The server is shutting down." if self.closing else "The model is still loading. Try again.", 503
        )

    async def until_loaded(self) -> None:
        while self.waits_for_load and not (self.loaded or self.closing):
            await asyncio.sleep(0.05)

    @property
    def name(self) -> str:
        return self.served_name or self.engine.info.model

    def check_model(self, asked: str, only_ours: bool = False) -> None:
        """Refuses a request for another model that we know.

        Clients must send some name, so an unknown one is accepted, unless `only_ours`.
        """
        name = asked.removesuffix(":latest")
        repo = TARGETS.get(name, name).casefold()
        if not name or repo in (self.name.removesuffix(":latest").casefold(), self.engine.info.model.casefold()):
            return
        is_known = repo in map(str.casefold, TARGETS.values()) or self.is_downloaded(name)
        if is_known or (only_ours and "minicpm" not in repo):
            raise RefusalError(
                f"The model {asked} is not loaded. Ask for {self.name}, or start the server with another --model or "
                "--served-model-name.",
                404,
                code="model_not_found",
                param="model",
            )

    def options(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        return overridden(self.defaults, {name: value for name, value in asked.items() if value is not None})

    def health(self) -> dict[str, Any]:
        step = None if self.loaded else self.progress
        holding = {
            "stopping": self.closing,
            "downloading": step and step.stage == "download",
            "loading": not self.loaded or (self.busy and not self.resident),
            "failing": self.failed_last,
            "ready": self.resident,
            "unloaded": True,
        }
        state = next(state for state, holds in holding.items() if holds)
        return {"state": state, "progress": step and {"done": step.done, "total": step.total}}

    async def check_health(self) -> None:
        engine = self.engine
        if self.failed_last:
            try:
                await self.load(engine)
            except Error as error:
                raise RefusalError(str(error), 503) from None
            self.failed_last = False

    async def load(self, engine: Engine, keep_alive: float | None = None) -> None:
        """Loads the model by writing one token, which also shows that it works."""
        self.begin_requests(1, keep_alive)
        try:
            await engine.agenerate("Hello", max_tokens=1)
            self.note_resident()
        finally:
            self.end_requests(1)

    def note_resident(self) -> None:
        self.resident = True

    async def unload(self) -> None:
        """Now, or once the running requests end."""
        if self.busy:
            self._keep_alive = 0
        elif self.loaded:
            await self._unload_now(self.loaded)

    def _unload_now(self, engine: Engine) -> "asyncio.Future[None]":
        self.resident = False
        self._cancel_unloading()
        return asyncio.get_running_loop().run_in_executor(None, engine.unload)

    def _cancel_unloading(self) -> None:
        if self._unloading:
            self._unloading.cancel()
        self._unloading = None

    @property
    def unloads_in(self) -> float | None:
        return self._unloading.when() - asyncio.get_running_loop().time() if self._unloading else None

    def begin_requests(self, requests: int, keep_alive: float | None = None, for_owner: bool = False) -> None:
        over_http = self.busy - self.busy_for_owner
        self.busy_for_owner += requests * for_owner
        if not for_owner and over_http and over_http + requests > self.capacity:
            raise RefusalError("Too many requests are waiting. Try again, or raise --max-queue.", 503)
        self.busy, self._keep_alive = self.busy + requests, keep_alive
        self._cancel_unloading()
        self._awake.hold()

    def end_requests(self, requests: int, for_owner: bool = False) -> None:
        self.busy_for_owner -= requests * for_owner
        self.busy, self.served = self.busy - requests, self.served + requests
        if self.busy:
            return
        self._awake.release()
        self._cancel_unloading()
        seconds = self.idle_seconds if self._keep_alive is None else self._keep_alive
        if seconds is not None and seconds >= 0 and self.loaded:
            self._unloading = asyncio.get_running_loop().call_later(seconds, self._unload_now, self.loaded)

    def close(self) -> None:
        self.closing = True
        for end in list(self.on_close):
            end()
