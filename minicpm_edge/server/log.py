"""One line for each request. Whatever handles it adds to the line through `note`."""

import json
import time
from collections.abc import Callable, Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minicpm_edge import Reply

_NOTES = "minicpm_edge.notes"


def note(scope: Scope, text: str) -> None:
    scope.setdefault(_NOTES, []).append(" ".join(text.split()))


def outcome(replies: Sequence[Reply]) -> str:
    stats, written = replies[0].stats, sum(reply.stats.completion_tokens for reply in replies)
    return (
        f"{'/'.join(dict.fromkeys(reply.finish_reason for reply in replies))}, "
        f"{stats.prompt_tokens:,} in ({stats.cached_tokens:,} cached), {written:,} out, "
        f"queued {stats.queued_seconds:.2f} s, first token {stats.first_token_seconds:.2f} s, "
        f"{stats.tokens_per_second:.1f} tok/s, {stats.accepted_tokens} of {stats.drafted_tokens} drafted accepted"
    )


def logged(app: ASGIApp, log: Callable[[str], None]) -> ASGIApp:
    async def with_a_line(scope: Scope, receive: Receive, send: Send) -> None:
        began, status, notes = time.monotonic(), "---", scope.setdefault(_NOTES, [])

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, watched)
        finally:
            path = json.dumps(scope["path"][:200])[1:-1]  # It may hold a newline. The query may hold a key.
            log(f"{scope['method']} {path} {status} {time.monotonic() - began:.2f} s {'; '.join(notes)}".rstrip())

    return with_a_line
