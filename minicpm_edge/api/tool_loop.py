"""A chat's turn as one generator: ask the model, approve and run its calls, and ask again.

The generator never waits. It yields what it needs, and a driver sends the outcome back, as with httpx's `auth_flow`.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from minicpm_edge.api.turn import Turn
from minicpm_edge.events import Reply, ToolResult, ToolStatus
from minicpm_edge.runtime.channel import Channel
from minicpm_edge.text.prompt.messages import Message

_REFUSED = "The user did not allow this call, so it was not run."
_STOPPED = "The call was stopped before it finished. It may have done a part of its work."


class Ask(NamedTuple):
    """The driver passes on the events of this request, and sends back its reply."""

    channel: Channel


class Approve(NamedTuple):
    """The driver calls the approval hook, and sends back its verdict."""

    function: Callable[[], Any]


class Run(NamedTuple):
    """The driver calls the tool, and sends back its result or throws in its exception."""

    function: Callable[[], Any]


class StoppedError(Exception):
    """An async hook or tool was cancelled before it finished."""


# A `ToolResult` is only passed on to the reader.
Step = Ask | Approve | Run | ToolResult
Flow = Generator[Step, Any, None]


def ask_once(channel: Channel) -> Flow:
    yield Ask(channel)


def tool_loop(turn: Turn, messages: list[Message]) -> Flow:
    reply: Reply = yield Ask(turn.ask(messages))
    while calls := turn.calls(reply):
        from minicpm_edge.api.results import error_text, result_text  # It imports pydantic, which is slow.

        for call in calls:
            status: ToolStatus
            verdict = (yield Approve(partial(turn.approve, call))) if turn.approve and turn.can_run(call) else True
            if isinstance(verdict, str) or not verdict:
                text, status = result_text(verdict or _REFUSED), "refused"
            else:
                try:
                    text, status = result_text((yield Run(partial(turn.run, call)))), "ok"
                except StoppedError:
                    text, status = _STOPPED, "stopped"
                except Exception as error:
                    text, status = error_text(error), "error"
            yield turn.add_result(reply, call, text, status)
        if not turn.is_latest:
            return
        reply = yield Ask(turn.ask_again())
