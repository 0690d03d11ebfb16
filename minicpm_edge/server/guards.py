"""What keeps web pages and strangers out, and bounds what a request may send."""

import asyncio
import hmac
import ipaddress
import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from minicpm_edge import InputError
from minicpm_edge.limits import measure
from minicpm_edge.server.refusal import RefusalError

MAX_BODY_BYTES = 32_000_000
_BODY_SECONDS = 60
_MAX_VALUES = 1_000_000
_LOCAL_NAMES = ("localhost", "host.docker.internal")


def _is_local(host: str) -> bool:
    """This stops DNS rebinding: a page that points its own name at this machine still sends that name as the host."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name.lower() in _LOCAL_NAMES or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _checking(app: ASGIApp, check: Callable[[Scope, Headers], None]) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                check(scope, Headers(scope=scope))
        except RefusalError as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await app(scope, receive, send)

    return checked


@dataclass(frozen=True)
class Guards:
    on_loopback: bool
    origins: Sequence[str]
    api_key: str | None

    def around(self, app: ASGIApp) -> ASGIApp:
        """A browser's preflight carries no key, so it is answered before the key is asked for."""
        inner = _checking(app, self._check_key)
        shared = CORSMiddleware(inner, (), ["*"], ["*"], allow_origin_regex=self._allowed, allow_private_network=True)
        return _checking(shared, self._check_sender)

    @property
    def _allowed(self) -> str:
        """The pattern of allowed origins. If none is allowed, it matches nothing."""
        origins = (re.escape(re.sub("(?<!/)/$", "", origin)) for origin in self.origins)
        patterns = (origin.replace(r":\*", r"(:\d+)?").replace(r"\*", ".*") for origin in origins)
        return f"(?i)(?:{'|'.join(patterns) or '(?!)'})"

    def _check_sender(self, scope: Scope, headers: Headers) -> None:
        if self.on_loopback and not all(map(_is_local, headers.getlist("host"))):
            raise RefusalError("The Host header is not this machine's. Use 127.0.0.1 or localhost.", 403)
        for origin in headers.getlist("origin"):
            if not re.fullmatch(self._allowed, origin):
                way_out = f"If you trust this one, start it with --allow-origin {shlex.quote(origin[:200])}"
                raise RefusalError(f"Web pages may not use this server. {way_out}", 403)

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        if self.api_key and scope["path"] != "/health":
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            wanted = self.api_key.encode(errors="surrogateescape")
            if not any(hmac.compare_digest(key.encode("latin-1"), wanted) for key in offered):
                raise RefusalError(
                    "The API key is missing or wrong. Send it as a Bearer token.", 401, code="invalid_api_key"
                )


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def _parse(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data, parse_constant=_not_json)
        measure(body, "The body", _MAX_VALUES)
    except (ValueError, RecursionError, InputError) as cause:
        raise RefusalError(f"The body is not JSON that can be used: {cause}") from None
    if not isinstance(body, dict):
        raise RefusalError("The body must be a JSON object.")
    return body


async def read_body(request: Request) -> dict[str, Any]:
    # Any page can send a form or plain text without a preflight. Ollama's examples send a form, but with no Origin.
    any_type = request.scope["path"].startswith("/api/") and "origin" not in request.headers
    if not any_type and request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RefusalError("The body must be sent as JSON. Set Content-Type: application/json.", 415)
    too_large = RefusalError(f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes. Send less.", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise RefusalError(f"The body did not arrive within {_BODY_SECONDS} seconds. Send it again.", 408) from None
    return await run_in_threadpool(_parse, bytes(data))
