"""Why a request is not served, in the shape that its dialect expects."""

import json
import re
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minicpm_edge import ContextError, Error, InputError
from minicpm_edge.server.log import note

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_QUOTED = re.compile(r""" ?(?<!\w)['"\[{(].*""", re.DOTALL)


def without_quotations(message: str) -> str:
    """For the log. The engine may quote a part of a request, such as one that it cannot read."""
    return _QUOTED.sub(" …", message)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which can carry whatever a request held."""
    return Response(json.dumps(body), status, headers, "application/json")


class _Refused(Response):
    reason = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        note(scope, self.reason)
        await super().__call__(scope, receive, send)


class RefusalError(Exception):
    def __init__(self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.reason = message[:400]  # for the log

    @classmethod
    def of(cls, error: Exception) -> "RefusalError":
        if isinstance(error, RefusalError):
            return error
        if not isinstance(error, Error):
            return cls(f"The server failed ({type(error).__name__}). Please report it, with the request.", 500)
        if isinstance(error, ContextError):
            # Agents compact their history on this code, and some on these words.
            return cls(
                f"The prompt is too long for the maximum context length. {error}", code="context_length_exceeded"
            )
        if not isinstance(error, InputError):
            return cls(str(error), 500)
        refusal = cls(str(error))
        refusal.reason = without_quotations(refusal.reason)
        return refusal

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/api/"):
            return {"error": str(self)}
        kind = _KINDS.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error} if path.startswith("/v1/messages") else {"error": error}

    def response(self, path: str, **more: Any) -> Response:
        headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
        headers |= {status: {"Connection": "close"} for status in (408, 413)}
        refused = _Refused(
            json.dumps(self.body(path) | more), self.status, headers.get(self.status), "application/json"
        )
        refused.reason = self.reason
        return refused
