"""Shows a stream at a steady frame rate, and turns Ctrl-C into a cancel."""

import os
import queue
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from minicpm_edge import Done, Event, Reply, Stream
from minicpm_edge.cli.render.trace import TracedView
from minicpm_edge.cli.render.views import View

_FRAME_SECONDS = 1 / 30
# Drawing takes no more than this share of the time, however slow the terminal.
_DRAWING_SHARE = 0.2


def _in_foreground() -> bool:
    """A background job that changes the terminal's settings is stopped."""
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


@contextmanager
def _no_echo() -> Iterator[None]:
    """An echoed key, or ^C, would move the cursor from under the painter. What is typed is kept for the prompt."""
    if not (sys.stdout.isatty() and _in_foreground()):
        yield
        return
    before, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    quiet[3] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        if _in_foreground():
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def play(stream: Stream, view: View, trace: bool = False) -> Reply:
    view = TracedView(view) if trace else view
    # The MLX thread needs the interpreter several times a round, and by default waits 5 ms for it each time.
    sys.setswitchinterval(0.0002)
    arrived: queue.SimpleQueue[Event | BaseException | None] = queue.SimpleQueue()  # None is a Ctrl-C
    ended = threading.Event()

    def pump() -> None:
        try:
            for event in stream:
                arrived.put(event)
        except BaseException as error:
            arrived.put(error)
        ended.set()

    # A KeyboardInterrupt could land in the middle of a frame, so the handler only leaves a note.
    previous = signal.signal(signal.SIGINT, lambda *_: arrived.put(None))
    try:
        with _no_echo(), stream, closing(view):
            threading.Thread(target=pump, daemon=True).start()
            return _draw_frames(stream, view, arrived, ended)
    finally:
        signal.signal(signal.SIGINT, previous)


def _draw_frames(
    stream: Stream, view: View, arrived: queue.SimpleQueue[Event | BaseException | None], ended: threading.Event
) -> Reply:
    while True:
        try:
            batch = [arrived.get(timeout=0.1)]
        except queue.Empty:
            continue  # A signal that another thread received is handled only between waits.
        batch += [arrived.get() for _ in range(arrived.qsize())]
        if None in batch:
            stream.cancel()
        began = time.perf_counter()
        view.show([item for item in batch if item is not None and not isinstance(item, BaseException)])
        for item in batch:
            if isinstance(item, BaseException):
                raise item
            if isinstance(item, Done):
                return item.reply
        ended.wait(max(_FRAME_SECONDS, (time.perf_counter() - began) * (1 / _DRAWING_SHARE - 1)))


def why_cut(reply: Reply, max_context: int) -> str | None:
    if reply.finish_reason != "length":
        return None
    if reply.stats.prompt_tokens + reply.stats.completion_tokens >= max_context:
        return f"The answer was cut off: the context of {max_context:,} tokens is full. Raise --max-context."
    return f"The answer was cut off after {reply.stats.completion_tokens:,} tokens. Raise --max-tokens."


def summary(reply: Reply, max_context: int) -> str:
    stats = reply.stats
    ending = {"cancelled": "stopped · ", "length": "out of tokens · "}.get(reply.finish_reason, "")
    used = stats.prompt_tokens + stats.completion_tokens
    return (
        f"{ending}{stats.tokens_per_second:.1f} tok/s · first token {stats.first_token_seconds:.2f} s · "
        f"{stats.tokens_per_round:.1f} tok/round · context {used:,}/{max_context:,}"
    )
