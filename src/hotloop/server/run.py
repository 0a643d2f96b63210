"""Runs a server with one engine, as `hotloop serve` and each of its replicas do."""

import gc
import socket
from collections.abc import Callable
from contextlib import closing

from starlette.types import ASGIApp

from hotloop.config import EngineOptions, RequestLimits, ServerOptions
from hotloop.core.logging import start_server_log
from hotloop.engine.client import EngineCoreClient


def serve_engine(
    model: str,
    options: EngineOptions,
    server: ServerOptions,
    limits: RequestLimits,
    listener: socket.socket,
    middleware: Callable[[ASGIApp, EngineCoreClient], ASGIApp] | None = None,
    holds_probes: bool = False,
) -> None:
    """Serves until a signal comes, and raises if the engine dies. `middleware` runs behind the check of the API key.

    While the model loads, a health check gets a 503, or with `holds_probes` waits for the outcome.
    """
    start_server_log()
    with closing(EngineCoreClient(model, options, limits.max_stall_seconds)) as engine:
        # These are imported while the engine loads.
        from hotloop.server.app import make_app
        from hotloop.server.lifecycle import WebServer
        from hotloop.server.state import open_server_state

        with (
            WebServer(server, listener, engine.abandon, holds_probes) as web,
            open_server_state(engine, options, server, limits) as state,
        ):
            app = make_app(state)
            if middleware:
                app.add_middleware(middleware, engine)
            gc.freeze()  # Otherwise each full collection would walk through all that has been imported.
            web.wait_for(web.serve_app(app, engine, state.admission.drain, state.metrics.responses))
