"""Runs the web server until a signal has drained it, or its engine has died."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Protocol

import uvicorn
from prometheus_client import Counter
from starlette.applications import Starlette

from hotloop.config import ServerOptions
from hotloop.core.errors import HotloopError
from hotloop.core.logging import notice, warn
from hotloop.server.app import for_clients
from hotloop.server.auth import is_loopback
from hotloop.server.connections import TimedProtocol
from hotloop.server.protocols.errors import STOPPING

FAREWELL_SECONDS = 2  # In this time errors reach their clients, and a health check can see the failure.


class Backend(Protocol):
    """What stands behind the routes: an `EngineCoreClient`, or a router with its replicas."""

    fault: str | None  # This tells why it will never answer again.

    async def connect(self, on_death: Callable[[], None]) -> None: ...

    def disconnect(self) -> None: ...

    def fail_all(self, cause: str) -> None: ...


class WebServer(uvicorn.Server):
    """Serves an application on a listening socket. At the first signal it calls `on_drain`, and waits for requests."""

    def __init__(
        self,
        app: Starlette,
        backend: Backend,
        on_drain: Callable[[], None],
        responses: Counter,
        options: ServerOptions,
        listener: socket.socket,
    ) -> None:
        on_loopback = is_loopback(listener.getsockname()[0])
        if not options.api_key and not on_loopback:
            warn("anyone who can reach this machine can use the server; set --api-key")
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        config = uvicorn.Config(
            for_clients(app, options, on_loopback, responses),
            http=TimedProtocol,  # It also limits the size of headers.
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # Clients and balancers close a connection sooner, so none meets a reset.
            timeout_graceful_shutdown=FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._backend, self._on_drain, self._options, self._listener = backend, on_drain, options, listener
        self._stopping, self._hurried = asyncio.Event(), False

    async def run_until_stopped(self) -> None:
        """Returns after a signal, and raises if the backend has died."""
        backend, self._loop = self._backend, asyncio.get_running_loop()
        await backend.connect(on_death=self._stopping.set)
        try:
            await self.serve([self._listener])
        finally:
            backend.disconnect()
        if backend.fault:
            raise HotloopError(backend.fault)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts to drain at the first signal, and stops at once at the second."""
        self._hurried = self._stopping.is_set()
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def main_loop(self) -> None:
        """Sleeps until the server must stop, and then drains it. uvicorn's own loop wakes ten times a second."""
        host, port, *_ = self._listener.getsockname()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        scheme = "https" if self._options.ssl_certfile else "http"
        notice(f"serving {self._options.served_model_name[0]} at {scheme}://{address}")
        await self._stopping.wait()
        self._on_drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._options.drain_seconds):
                await self._drain()
        self._backend.fail_all(STOPPING)
        if self._backend.fault:
            await asyncio.sleep(FAREWELL_SECONDS)

    async def _drain(self) -> None:
        if self.server_state.tasks and not self._backend.fault:
            notice(f"finishing open requests, for up to {self._options.drain_seconds:g} s; signal again to stop now")
        while self.server_state.tasks and not (self._hurried or self._backend.fault):
            await asyncio.sleep(0.05)
