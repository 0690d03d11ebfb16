"""Why a request is not served, in the shape that its dialect expects."""

import json
from typing import Any

from starlette.responses import Response

from minicpm_edge import ContextError, Error, InputError

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which can carry whatever a request held."""
    return Response(json.dumps(body), status, headers, "application/json")


class RefusalError(Exception):
    def __init__(self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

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
        return cls(str(error), 400 if isinstance(error, InputError) else 500)

    @property
    def summary(self) -> str:
        """For the log. What is wrong with a request may quote it, and a failure of ours does not."""
        return f"500 {' '.join(str(self).split())}" if self.status == 500 else str(self.status)

    def body(self, path: str) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error} if path.startswith("/v1/messages") else {"error": error}

    def response(self, path: str) -> Response:
        headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
        headers |= {status: {"Connection": "close"} for status in (408, 413)}
        return json_response(self.body(path), self.status, headers.get(self.status))
