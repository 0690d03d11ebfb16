"""Loads the engine on a thread, so that the prompt takes typing meanwhile."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from typing import Any

from minicpm_edge import Engine, Progress
from minicpm_edge.cli.console import LoadDisplay

OpenEngine = Callable[[Callable[[Progress], object]], Engine]


class BackgroundLoad:
    def __init__(self, open_engine: OpenEngine) -> None:
        self._engine: Future[Engine] = Future()
        self._reading_weights: Future[None] = Future()
        self._abandoned = False
        self._display = LoadDisplay()
        self._thread = threading.Thread(target=self._load, args=(open_engine,), daemon=True)
        self._thread.start()

    def _load(self, open_engine: OpenEngine) -> None:
        try:
            with closing(self._display):
                self._engine.set_result(open_engine(self._progress))
        except BaseException as error:
            self._engine.set_exception(error)

    def _progress(self, step: Progress) -> None:
        if self._abandoned:
            raise InterruptedError
        self._display(step)
        if step.stage == "load" and not self._reading_weights.done():
            self._reading_weights.set_result(None)

    def wait_until_checked(self) -> None:
        """Downloads draw on the terminal, and a wrong name should fail before anything is typed."""
        stages: list[Future[Any]] = [self._reading_weights, self._engine]
        while not wait(stages, timeout=0.1, return_when="FIRST_COMPLETED").done:
            pass
        if self._engine.done():
            self._engine.result()

    def when_done(self, work: Callable[[], None]) -> None:
        """Calls back when the load has ended or failed: now if it already has, and otherwise on the loading thread."""
        self._engine.add_done_callback(lambda loaded: None if self._abandoned else work())

    @property
    def failed(self) -> bool:
        return self._engine.done() and self._engine.exception() is not None

    @property
    def engine(self) -> Engine:
        return self._engine.result()

    def close(self) -> None:
        self._abandoned = True
        self._thread.join(timeout=4)  # A request to the hub may hang, and need not be waited for.
        self._display.close()
        if self._engine.done() and not self.failed:
            self.engine.close()
