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
from minicpm_edge.server.state import ServerState

_DIALECTS: tuple[type[Dialect], ...] = (ChatCompletions, Completions, Responses, Messages, OllamaChat, OllamaGenerate)
Handler = Callable[[ServerState, Request], Awaitable[Any]]


async def _body(state: ServerState, request: Request) -> Body:
    body = await read_body(request)
    if state.logs_prompts:
        note(request.scope, json.dumps(body, ensure_ascii=False))
    await state.until_loaded()
    return body


def _client(request: Request, body: Body) -> str:
    """Identifies the client program, as far as HTTP can. It only decides whose share of the slots a request takes."""
    return ascii((request.client and request.client.host, request.headers.get("user-agent"), body.get("user")))[:500]


async def _answer(kind: type[Dialect], state: ServerState, request: Request) -> Exchange | Response:
    body = await _body(state, request)
    dialect = await run_in_threadpool(kind, body, state, _client(request, body))
    if dialect.unknown:
        note(request.scope, f"ignores the unknown fields {json.dumps(dialect.unknown)[:300]}")
    if dialect.asks or not isinstance(dialect, Ollama):
        return Exchange(dialect)
    unloads = dialect.keep_alive_seconds == 0
    await (state.unload() if unloads else state.load(state.engine, dialect.keep_alive_seconds))
    return json_response(dialect.envelope(dialect.said(), done=True) | {"done_reason": "unload" if unloads else "load"})


def _count_tokens(state: ServerState, body: Body) -> Body:
    (ask,) = Messages(body, state).asks
    return {"input_tokens": state.engine.count_tokens(ask.prompt, **ask.options)}


def _tokenize(state: ServerState, body: Body) -> Body:
    """It takes the field names of llama-server and of vLLM."""
    state.check_model(field(body, "model", str, "")[:200])
    engine, given = state.engine, [name for name in ("content", "prompt", "text") if body.get(name) is not None]
    if len(given) != 1:
        raise RefusalError("Give the text as content or prompt. /v1/messages/count_tokens counts messages.")
    ids = engine.tokenize(field(body, given[0], str, ""))
    pieces = field(body, "with_pieces", bool, False)
    tokens = [{"id": token, "piece": engine.detokenize([token])} for token in ids] if pieces else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": engine.info.max_context}


def _detokenize(state: ServerState, body: Body) -> Body:
    state.check_model(field(body, "model", str, "")[:200])
    if body.get("tokens") is None:
        raise RefusalError("tokens is missing. Give a list of token ids.", param="tokens")
    return dict.fromkeys(("content", "prompt"), state.engine.detokenize(field(body, "tokens", list[int], [])))


def _posted(answer: Callable[[ServerState, Body], Body]) -> Handler:
    async def handle(state: ServerState, request: Request) -> Response:
        return json_response(await run_in_threadpool(answer, state, await _body(state, request)))

    return handle


def _got(answer: Callable[[ServerState], Body]) -> Handler:
    async def handle(state: ServerState, request: Request) -> Response:
        await state.until_loaded()
        state.check_model(request.path_params.get("name", "")[:200])
        return json_response(answer(state))

    return handle


async def _health(state: ServerState, request: Request) -> Response:
    try:
        await state.check_health()
    except RefusalError as refusal:
        return refusal.response("/health", status="unavailable", **state.health())
    return json_response({"status": "ok", **state.health()})


async def _ollama_root(state: ServerState, request: Request) -> Response:
    """Ollama's clients look for exactly these words."""
    return PlainTextResponse("Ollama is running")


async def _ollama_version(state: ServerState, request: Request) -> Response:
    return json_response({"version": listings.OLLAMA_VERSION})


async def _not_served(state: ServerState, request: Request) -> Response:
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


def build_app(state: ServerState, guards: Guards) -> ASGIApp:
    def route(method: str, path: str, handle: Handler) -> Route:
        async def endpoint(request: Request) -> Any:
            try:
                return await handle(state, request)
            except ClientDisconnect:
                note(request.scope, "dropped by its client")
                return Response(status_code=400)
            except Exception as error:
                return RefusalError.of(error).response(path)

        return Route(path, endpoint, methods=[method])

    routes = [route(*name.partition(" ")[::2], handle) for name, handle in _ROUTES.items()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return logged(guards.around(app), state.log)
