"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from minicpm_edge.server.dialects.base import Dialect
from minicpm_edge.server.dialects.chat import ChatCompletions
from minicpm_edge.server.dialects.completions import Completions
from minicpm_edge.server.dialects.messages import Messages
from minicpm_edge.server.dialects.responses import Responses
from minicpm_edge.server.exchange import Exchange
from minicpm_edge.server.guards import Guards, read_body
from minicpm_edge.server.refusal import RefusalError, json_response
from minicpm_edge.server.service import Service

_DIALECTS: tuple[type[Dialect], ...] = (ChatCompletions, Completions, Responses, Messages)
_STARTED = int(time.time())


async def _answer(dialect: type[Dialect], service: Service, request: Request) -> Exchange:
    return Exchange(await run_in_threadpool(dialect, await read_body(request), service))


async def _count_tokens(service: Service, request: Request) -> Response:
    (ask,) = (await run_in_threadpool(Messages, await read_body(request), service)).asks
    return json_response(
        {"input_tokens": await run_in_threadpool(service.engine.count_tokens, ask.prompt, **ask.options)}
    )


async def _models(service: Service, request: Request) -> Response:
    """With the fields of both OpenAI's and Anthropic's lists."""
    name, created = service.name, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED))
    model = {"id": name, "object": "model", "created": _STARTED, "owned_by": "minicpm-edge"}
    model |= {
        "type": "model",
        "display_name": name,
        "created_at": created,
        "lifecycle": "active",
    }
    model |= dict.fromkeys(("max_model_len", "max_input_tokens", "max_tokens"), service.engine.info.max_context)
    listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return json_response(model if request.path_params else listing)


async def _health(service: Service, request: Request) -> Response:
    await service.check_health()
    return json_response({"status": "ok"})


def build_app(service: Service, guards: Guards) -> ASGIApp:
    def route(path: str, method: str, handle: Callable[[Service, Request], Awaitable[Any]]) -> Route:
        async def endpoint(request: Request) -> Any:
            try:
                return await handle(service, request)
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                refusal = RefusalError.of(error)
                if method == "POST":
                    service.log(f"{path} {refusal.summary}")
                return refusal.response(path)

        return Route(path, endpoint, methods=[method])

    def no_route(request: Request, error: Any) -> Response:
        known = ", ".join(f"POST {dialect.path}" for dialect in _DIALECTS)
        return RefusalError(f"{error.detail}. This server has {known} and GET /v1/models.", error.status_code).response(
            request.scope["path"]
        )

    routes = [route(dialect.path, "POST", partial(_answer, dialect)) for dialect in _DIALECTS]
    routes += [route(f"{Messages.path}/count_tokens", "POST", _count_tokens), route("/health", "GET", _health)]
    routes += [route(path, "GET", _models) for path in ("/v1/models", "/v1/models/{name:path}")]
    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route})
    app.router.redirect_slashes = False
    return guards.around(app)
