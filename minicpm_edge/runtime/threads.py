"""The one MLX thread, and two more that do the tokenizing and the disk's work. Each runs its jobs in order.

Nothing here takes a lock that an interrupt, a finalizer or a fork could leave held. All waiting is done by
`SimpleQueue`.
"""

import atexit
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from minicpm_edge.errors import Error

T = TypeVar("T")
ThreadJob = Callable[[], object]
THREAD_PREFIX = "minicpm-edge "


class Process:
    exiting = False  # long work watches this, so that a process can exit in the middle of a reply
    forked = False  # whether this is a fork of a process whose threads were running
    uses_blas = False


class Worker:
    """Python joins a ThreadPoolExecutor before `atexit`, so a reply could not be cancelled first. Hence this class."""

    def __init__(self, name: str, last_job: ThreadJob = lambda: None) -> None:
        self._jobs: queue.SimpleQueue[ThreadJob | None] = queue.SimpleQueue()
        self._name, self._last_job = THREAD_PREFIX + name, last_job
        self._claim: dict[str, threading.Thread] = {}
        self._stopped = False
        self.jobs_done = 0

    @property
    def thread(self) -> threading.Thread | None:
        return self._claim.get("thread")

    def post(self, job: ThreadJob) -> None:
        """Queues a job. If it raises, the error goes to `threading.excepthook`."""
        check_not_forked()
        if self._stopped:
            raise Error("The process is exiting, so the engine takes no more work.")
        if not self.thread:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        self._jobs.put(job)

    def call(self, job: Callable[[], T]) -> T:
        check_may_wait(self)
        outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                outcome.put((job(), None))
            except BaseException as error:
                outcome.put((None, without_locals(error)))

        self.post(run)
        result: T
        result, error = outcome.get()
        if error:
            raise error
        return result

    def stop(self) -> None:
        self._jobs.put(None)
        if self.thread:
            self.thread.join()
        self._stopped = True

    def _serve(self) -> None:
        # Two callers may each have started a thread, and only one may stay.
        if self._claim.setdefault("thread", threading.current_thread()) is threading.current_thread():
            while self._serve_one():
                self.jobs_done += 1
            self._stopped = True
            while not self._jobs.empty():
                self._serve_one()
            self._last_job()

    def _serve_one(self) -> bool:
        """This is a separate function so that an idle thread keeps nothing of its last job alive in a local."""
        job = self._jobs.get()
        if job:
            try:
                job()
            except Exception as error:  # Every engine in the process needs this thread to survive.
                failure = type(error), error, error.__traceback__, threading.current_thread()
                threading.excepthook(threading.ExceptHookArgs(failure))
                without_locals(error)
        return job is not None


def without_locals(error: BaseException) -> BaseException:
    """A traceback's frames hold arrays, which must neither leave the MLX thread nor stay alive."""
    traceback.clear_frames(error.__traceback__)
    return error


def _release_mlx() -> None:
    if mx := sys.modules.get("mlx.core"):
        mx.synchronize()
        mx.clear_streams()


TEXT_THREAD = Worker("text")
DISK_THREAD = Worker("disk")
MLX_THREAD = Worker("MLX", _release_mlx)


def on_a_worker() -> bool:
    """A caller's code runs on our threads only as a finalizer, because the garbage collector can run on any thread."""
    return threading.current_thread().name.startswith(THREAD_PREFIX)


def check_not_forked() -> None:
    if Process.forked:
        raise Error(
            "A forked process cannot use MLX after its parent has. Start it with multiprocessing's spawn method."
        )


def check_may_wait(worker: Worker | None = None) -> None:
    check_not_forked()
    # The disk thread fetches what it writes from the MLX thread, which never waits for it.
    if on_a_worker() and not (worker is MLX_THREAD and threading.current_thread() is DISK_THREAD.thread):
        raise Error("The engine cannot be waited for in a finalizer. Only cancel or close it there.")


_forks_done: queue.SimpleQueue[None] = queue.SimpleQueue()
_forking = threading.local()


def _rest_for_fork() -> None:
    """Pauses the MLX thread.

    OpenBLAS stops its threads at a fork, so a product that was running then would never end.
    """
    _forking.held = Process.uses_blas and not (Process.forked or Process.exiting or on_a_worker())
    if _forking.held:
        at_rest: queue.SimpleQueue[None] = queue.SimpleQueue()

        def rest() -> None:
            try:
                sys.modules["mlx.core"].synchronize()
            finally:
                at_rest.put(None)
                _forks_done.get()

        MLX_THREAD.post(rest)
        at_rest.get()


def _go_on_after_fork() -> None:
    if _forking.held:
        _forks_done.put(None)


def _note_fork() -> None:
    Process.forked = Process.forked or MLX_THREAD.thread is not None


os.register_at_fork(before=_rest_for_fork, after_in_parent=_go_on_after_fork, after_in_child=_note_fork)


@atexit.register
def _stop_workers() -> None:
    # Left running, the MLX thread aborts the process as the interpreter goes down.
    Process.exiting = True
    if not Process.forked:
        TEXT_THREAD.stop()
        if MLX_THREAD.thread:
            for _ in range(2):  # Replies end in their next step, and may leave work for the disk.
                MLX_THREAD.call(lambda: None)
        DISK_THREAD.stop()
        MLX_THREAD.stop()
