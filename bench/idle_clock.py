"""The thread's CPU time from the end of each wait on the device to the next launch, while a GPU would stand idle."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import thread_time
from typing import Any
from unittest import mock

import mlx.core as mx


class IdleClock:
    def __init__(self) -> None:
        self.after_verdict = self.after_draft = self.in_mlx = 0.0
        self._since: float | None = None
        self._read_tokens = False

    @property
    def idle(self) -> bool:
        return self._since is not None

    def restart(self) -> None:
        self.after_verdict = self.after_draft = self.in_mlx = 0.0

    def _launched(self) -> None:
        if self._since is not None:
            gap, self._since = thread_time() - self._since, None
            self.after_verdict += gap * self._read_tokens
            self.after_draft += gap * (not self._read_tokens)
        self._read_tokens = False

    def _timed(self, call: Callable[..., Any], launches: bool, waits: bool) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if launches:
                self._launched()
            began = thread_time()
            result = call(*arguments)
            self.in_mlx += thread_time() - began
            self._read_tokens |= not launches
            if waits and self._since is None:
                self._since = thread_time()
            return result

        return timed

    @contextmanager
    def installed(self) -> Iterator[None]:
        calls = [
            (mx, "async_eval", True, False),
            (mx, "eval", True, True),
            (mx.array, "item", False, True),
            (mx.array, "tolist", False, True),
        ]
        with ExitStack() as stack:
            for owner, name, launches, waits in calls:
                stack.enter_context(mock.patch.object(owner, name, self._timed(getattr(owner, name), launches, waits)))
            yield

    def by_round(self, marks: list[list[float]]) -> Callable[..., None]:
        """A callback for the end of each round, on the decoding thread: it adds the running totals to `marks`."""
        return lambda *_, **__: marks.append([self.after_verdict, self.after_draft, thread_time() - self.in_mlx])
