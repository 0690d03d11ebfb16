"""The one MLX thread, and a second that keeps tokenizing off callers' threads. Both serve a queue in order."""

import atexit
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from minicpm_edge.errors import Error

T = TypeVar("T")

# Long jobs watch this, so that a process can exit in the middle of a reply.
EXITING = threading.Event()


class Worker:
    """Not a ThreadPoolExecutor: Python joins those before `atexit`, where a reply could not be cancelled first."""

    def __init__(self, name: str, last_job: Callable[[], None] = lambda: None) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._last_job = last_job
        self._lock = threading.RLock()  # A finalizer may submit while its thread is already submitting.
        self._started = self._stopped = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        with self._lock:
            if self._stopped:
                raise Error("The process is exiting, so the engine takes no more work.")
            self._jobs.put((job, result))
            if not self._started:
                self._started = True
                self._thread.start()
        return result

    def call(self, job: Callable[[], T]) -> T:
        return self.submit(job).result()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        if self._started:
            self._thread.join()

    def _serve(self) -> None:
        while self._serve_one():
            pass
        self._last_job()

    def _serve_one(self) -> bool:
        """A call of its own, so that an idle thread holds on to nothing of its last job."""
        item = self._jobs.get()
        if item is None:
            return False
        job, result = item
        try:
            result.set_result(job())
        except BaseException as error:
            result.set_exception(without_locals(error))
        return True


def without_locals(error: BaseException) -> BaseException:
    """A traceback's frames hold arrays, which must neither leave the MLX thread nor stay alive."""
    traceback.clear_frames(error.__traceback__)
    return error


def _release_mlx() -> None:
    if mx := sys.modules.get("mlx.core"):
        mx.synchronize()
        mx.clear_streams()


TEXT_THREAD = Worker("minicpm-edge text")
MLX_THREAD = Worker("minicpm-edge MLX", _release_mlx)


@atexit.register
def _stop_workers() -> None:
    # Left running, the MLX thread aborts the process as the interpreter goes down.
    EXITING.set()
    TEXT_THREAD.stop()
    MLX_THREAD.stop()
