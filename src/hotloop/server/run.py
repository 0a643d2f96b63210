"""Runs a server with one engine, as `hotloop serve` and each of its replicas do."""

import asyncio
import gc
import socket
from collections.abc import Callable
from contextlib import closing

from starlette.types import ASGIApp

from hotloop.config import EngineOptions, RequestLimits, ServerOptions
from hotloop.engine.client import EngineCoreClient


def serve_engine(
    model: str,
    options: EngineOptions,
    server: ServerOptions,
    limits: RequestLimits,
    listener: socket.socket,
    middleware: Callable[[ASGIApp, EngineCoreClient], ASGIApp] | None = None,
) -> None:
    """Serves until a signal comes, and raises if the engine dies. `middleware` runs behind the check of the API key."""
    with closing(EngineCoreClient(model, options, limits.max_stall_seconds)) as engine:
        # These are imported while the engine loads.
        from hotloop.server.app import make_app
        from hotloop.server.lifecycle import WebServer
        from hotloop.server.state import open_server_state

        with open_server_state(engine, server, limits) as state:
            app = make_app(state)
            if middleware:
                app.add_middleware(middleware, engine)
            web = WebServer(app, engine, state.admission.drain, state.metrics.responses, server, listener)
            gc.freeze()  # Otherwise each full collection would walk through all that has been imported.
            asyncio.run(web.run_until_stopped())
