"""The routes."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from minicpm_edge.server import listings
from minicpm_edge.server.dialects.base import Dialect, field
from minicpm_edge.server.dialects.chat import ChatCompletions
from minicpm_edge.server.dialects.completions import Completions
from minicpm_edge.server.dialects.messages import Messages
from minicpm_edge.server.dialects.ollama import Ollama, OllamaChat, OllamaGenerate
from minicpm_edge.server.dialects.responses import Responses
from minicpm_edge.server.exchange import Exchange
from minicpm_edge.server.fields import Body
from minicpm_edge.server.guards import Guards, read_body
from minicpm_edge.server.log import logged, note
from minicpm_edge.server.refusal import RefusalError, json_response
from minicpm_edge.server.service import Service

_DIALECTS: tuple[type[Dialect], ...] = (ChatCompletions, Completions, Responses, Messages, OllamaChat, OllamaGenerate)
Handler = Callable[[Service, Request], Awaitable[Any]]


async def _body(service: Service, request: Request) -> Body:
    body = await read_body(request)
    if service.logs_prompts:
        note(request.scope, json.dumps(body, ensure_ascii=False))
    await service.until_loaded()
    return body


def _client(request: Request, body: Body) -> str:
    """As near as HTTP tells one program from another. It only decides whose share of the slots a request takes."""
    return ascii((request.client and request.client.host, request.headers.get("user-agent"), body.get("user")))[:500]


async def _answer(kind: type[Dialect], service: Service, request: Request) -> Exchange | Response:
    body = await _body(service, request)
    dialect = await run_in_threadpool(kind, body, service, _client(request, body))
    if dialect.unknown:
        note(request.scope, f"ignores the unknown fields {json.dumps(dialect.unknown)[:300]}")
    if dialect.asks or not isinstance(dialect, Ollama):
        return Exchange(dialect)
    unloads = dialect.keep_alive_seconds == 0
    await (service.unload() if unloads else service.load(service.engine, dialect.keep_alive_seconds))
    return json_response(dialect.envelope(dialect.said(), done=True) | {"done_reason": "unload" if unloads else "load"})


def _count_tokens(service: Service, body: Body) -> Body:
    (ask,) = Messages(body, service).asks
    return {"input_tokens": service.engine.count_tokens(ask.prompt, **ask.options)}


def _tokenize(service: Service, body: Body) -> Body:
    """With llama-server's names, and vLLM's."""
    service.check_model(field(body, "model", str, "")[:200])
    engine, given = service.engine, [name for name in ("content", "prompt", "text") if body.get(name) is not None]
    if len(given) != 1:
        raise RefusalError("Give the text as content or prompt. /v1/messages/count_tokens counts messages.")
    ids = engine.tokenize(field(body, given[0], str, ""))
    pieces = field(body, "with_pieces", bool, False)
    tokens = [{"id": token, "piece": engine.detokenize([token])} for token in ids] if pieces else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": engine.info.max_context}


def _detokenize(service: Service, body: Body) -> Body:
    service.check_model(field(body, "model", str, "")[:200])
    if body.get("tokens") is None:
        raise RefusalError("tokens is missing. Give a list of token ids.", param="tokens")
    return dict.fromkeys(("content", "prompt"), service.engine.detokenize(field(body, "tokens", list[int], [])))


def _posted(answer: Callable[[Service, Body], Body]) -> Handler:
    async def handle(service: Service, request: Request) -> Response:
        return json_response(await run_in_threadpool(answer, service, await _body(service, request)))

    return handle


def _got(answer: Callable[[Service], Body]) -> Handler:
    async def handle(service: Service, request: Request) -> Response:
        await service.until_loaded()
        service.check_model(request.path_params.get("name", "")[:200])
        return json_response(answer(service))

    return handle


async def _health(service: Service, request: Request) -> Response:
    try:
        await service.check_health()
    except RefusalError as refusal:
        return refusal.response("/health", status="unavailable", **service.health())
    return json_response({"status": "ok", **service.health()})


async def _ollama_root(service: Service, request: Request) -> Response:
    """Ollama's clients look for these very words."""
    return PlainTextResponse("Ollama is running")


async def _ollama_version(service: Service, request: Request) -> Response:
    return json_response({"version": listings.OLLAMA_VERSION})


async def _not_served(service: Service, request: Request) -> Response:
    raise RefusalError(
        "This server writes text with one model. It makes no embeddings, and manages no models. "
        "Point the app at another server for those, such as Ollama, which can run beside this one.",
        501,
    )


_ROUTES: dict[str, Handler] = {
    **{f"POST {dialect.path}": partial(_answer, dialect) for dialect in _DIALECTS},
    f"POST {Messages.path}/count_tokens": _posted(_count_tokens),
    "POST /tokenize": _posted(_tokenize),
    "POST /detokenize": _posted(_detokenize),
    "GET /health": _health,
    "GET /v1/models": _got(listings.models),
    "GET /v1/models/{name:path}": _got(listings.model),
    "GET /": _ollama_root,
    "GET /api/version": _ollama_version,
    "GET /api/tags": _got(listings.tags),
    "GET /api/ps": _got(listings.running),
    "POST /api/show": _posted(listings.show),
    "POST /api/pull": _posted(listings.pull),
    **{f"POST /api/{name}": _not_served for name in ("embed", "embeddings", "create", "copy", "push")},
    **{f"POST {path}": _not_served for path in ("/v1/embeddings", "/embeddings", "/embedding")},
    "DELETE /api/delete": _not_served,
}


def _no_route(request: Request, error: Any) -> Response:
    known = ", ".join(f"POST {dialect.path}" for dialect in _DIALECTS)
    refusal = RefusalError(f"{error.detail}. This server has {known} and GET /v1/models.", error.status_code)
    return refusal.response(request.scope["path"])


def build_app(service: Service, guards: Guards) -> ASGIApp:
    def route(method: str, path: str, handle: Handler) -> Route:
        async def endpoint(request: Request) -> Any:
            try:
                return await handle(service, request)
            except ClientDisconnect:
                note(request.scope, "dropped by its client")
                return Response(status_code=400)
            except Exception as error:
                return RefusalError.of(error).response(path)

        return Route(path, endpoint, methods=[method])

    routes = [route(*name.partition(" ")[::2], handle) for name, handle in _ROUTES.items()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return logged(guards.around(app), service.log)
