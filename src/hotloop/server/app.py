"""The routes."""

import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Counter
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from hotloop import __version__
from hotloop.config import ServerOptions
from hotloop.core.errors import HotloopError, brief
from hotloop.server.auth import AuthMiddleware
from hotloop.server.model import ServedModel
from hotloop.server.protocols import tokens
from hotloop.server.protocols.anthropic import MessagesBody
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.errors import Json, StatusError
from hotloop.server.protocols.routes import PROTOCOLS
from hotloop.server.replies import error_response, json_response
from hotloop.server.state import ServerState

_ANSWERS: dict[str, tuple[type, Callable[[ServedModel, object], Json]]] = {
    "/v1/messages/count_tokens": (MessagesBody, tokens.count_tokens),
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
}
_MEDIA = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
PATHS_WITH_BODIES = frozenset([*PROTOCOLS, *_ANSWERS])


def empty_app(described: bool = True) -> FastAPI:
    app = FastAPI(
        title="hotloop",
        version=__version__,
        openapi_url="/openapi.json" if described else None,
        docs_url=None,  # FastAPI's own documentation pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_exception_handler(HotloopError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    return app


def make_app(state: ServerState) -> FastAPI:
    app = empty_app()
    _add_routes_with_bodies(app, state)
    _add_other_routes(app, state)
    return app


def for_clients(app: FastAPI, options: ServerOptions, on_loopback: bool, answers: Counter) -> ASGIApp:
    """Adds the page, and puts the guard in front."""
    guarded = AuthMiddleware(app, options, on_loopback, ["/health", *_add_page(app)], answers)
    origins = options.allowed_origins or ["*"] * bool(options.api_key)
    return CORSMiddleware(guarded, origins, ["*"], ["*"], expose_headers=["Retry-After"]) if origins else guarded


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HotloopError):
        error = StatusError(404, f"there is no route {brief(request.method + ' ' + path)}; /openapi.json lists them")
    return error_response(error, path)


def _add_routes_with_bodies(app: FastAPI, state: ServerState) -> None:
    def calling(kind: type[Protocol[Any]]) -> Callable[[Request], Any]:
        async def generate(request: Request) -> Response:
            return await state.handler(request, kind)

        return generate

    def answering(work: Callable[[ServedModel, object], Json]) -> Callable[[Request], Any]:
        async def answer(request: Request) -> Response:
            return json_response(await state.with_body(request, work))

        return answer

    routes = {path: (kind.body_type, calling(kind)) for path, kind in PROTOCOLS.items()}
    routes |= {path: (body, answering(work)) for path, (body, work) in _ANSWERS.items()}
    bodies = [body for body, _ in routes.values()]
    schemas, components = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    for (path, (_, endpoint)), schema in zip(routes.items(), schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        app.post(path, summary=path, openapi_extra={"requestBody": body})(endpoint)
    describe = app.openapi
    app.openapi = lambda: describe() | {"components": {"schemas": components}}  # type: ignore[method-assign]


def _add_other_routes(app: FastAPI, state: ServerState) -> None:
    model, started = state.model, int(time.time())

    def card(name: str) -> Json:
        """For OpenAI's clients and Anthropic's at once."""
        openai = {"object": "model", "created": started, "owned_by": "hotloop", "root": model.names[0]}
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
        anthropic = {"type": "model", "created_at": created, "display_name": name}
        return {"id": name, **openai, **anthropic, "max_model_len": model.capacity.context}

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [card(name) for name in model.names if name != "*"]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        model.check_name(name)
        return json_response(card(name or model.names[0]))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(model))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        state.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        return Response(state.metrics.page(request.state.tenant), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        state.check_health()
        return json_response({"success": await state.engine.reset_cache(request.state.tenant)})


def _add_page(app: FastAPI) -> list[str]:
    """Returns the paths of its files."""

    def serving(content: bytes, media: str) -> Callable[[], Any]:
        async def file() -> Response:
            return Response(content, headers=_PAGE_HEADERS, media_type=media)

        return file

    paths = []
    for file in (files(__package__) / "static").iterdir():
        if media := _MEDIA.get(file.name.rpartition(".")[2]):
            paths.append("/" if file.name == "index.html" else f"/page/{file.name}")
            endpoint = serving(file.read_bytes(), media)
            app.add_api_route(paths[-1], endpoint, methods=["GET", "HEAD"], include_in_schema=False)
    return paths
