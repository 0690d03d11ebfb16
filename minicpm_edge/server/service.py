"""The engine as the server shares it: whether it is ready, how much is asked of it, and when it may unload."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from minicpm_edge import Engine, Error
from minicpm_edge.options import CONSTRAINTS
from minicpm_edge.server.refusal import RefusalError


@dataclass
class Service:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    served_name: str | None = None
    capacity: int = 72  # requests, running and waiting
    idle_seconds: float | None = None
    log: Callable[[str], None] = lambda line: None
    loaded: Engine | None = None
    closing: bool = False
    doubtful: bool = False  # the model failed in the last request
    on_close: set[Callable[[], None]] = field(default_factory=set)
    _busy: int = 0
    _unloading: asyncio.TimerHandle | None = None

    @property
    def engine(self) -> Engine:
        if self.closing or not self.loaded:
            raise self.unavailable()
        return self.loaded

    def unavailable(self) -> RefusalError:
        return RefusalError(
            "The server is shutting down." if self.closing else "The model is still loading. Try again.", 503
        )

    @property
    def name(self) -> str:
        return self.served_name or self.engine.info.model

    def options(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in asked.items() if value is not None}
        return {
            name: v for name, v in self.defaults.items() if not (name in CONSTRAINTS and given.keys() & CONSTRAINTS)
        } | given

    async def check_health(self) -> None:
        engine = self.engine
        if self.doubtful:
            try:
                await engine.agenerate("Hello", max_tokens=1)
            except Error as error:
                raise RefusalError(str(error), 503) from None
            self.doubtful = False

    def enter(self, requests: int) -> None:
        if self._busy and self._busy + requests > self.capacity:
            raise RefusalError("Too many requests are waiting. Try again, or raise --max-queue.", 503)
        self._busy += requests
        if self._unloading:
            self._unloading.cancel()

    def leave(self, requests: int) -> None:
        self._busy -= requests
        if not self._busy and self.idle_seconds is not None and self.loaded:
            loop = asyncio.get_running_loop()
            if self._unloading:
                self._unloading.cancel()
            self._unloading = loop.call_later(self.idle_seconds, loop.run_in_executor, None, self.loaded.unload)

    def close(self) -> None:
        self.closing = True
        for end in list(self.on_close):
            end()
