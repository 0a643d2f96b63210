"""Runs the web server until a signal has drained it, or its engine has died."""

import asyncio
import logging
import socket
from contextlib import suppress
from types import FrameType

import uvicorn

from hotloop.core.errors import HotloopError
from hotloop.core.report import notice
from hotloop.core.settings import ServerOptions
from hotloop.server.http.app import make_app
from hotloop.server.http.desk import Desk
from hotloop.server.http.guard import is_loopback

FAREWELL_SECONDS = 2  # for errors to reach their clients, and a health check to see the failure


class WebServer(uvicorn.Server):
    def __init__(self, desk: Desk, options: ServerOptions, listener: socket.socket) -> None:
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        config = uvicorn.Config(
            make_app(desk, options, is_loopback(listener.getsockname()[0])),
            http="h11",  # which limits the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients and balancers keep a connection, so that none meets a reset
            timeout_graceful_shutdown=FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._desk, self._options, self._listener = desk, options, listener
        self._stopping, self._hurried = asyncio.Event(), False

    async def run_until_stopped(self) -> None:
        engine, self._loop = self._desk.engine, asyncio.get_running_loop()
        await engine.connect(on_death=self._stopping.set)
        try:
            await self.serve([self._listener])
        finally:
            engine.disconnect()
        if engine.fault:
            raise HotloopError(engine.fault)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurried = self._stopping.is_set()
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def main_loop(self) -> None:
        """In place of uvicorn's, which wakes ten times a second."""
        host, port, *_ = self._listener.getsockname()
        notice(f"serving {self._desk.model.names[0]} at http://{f'[{host}]' if ':' in host else host}:{port}")
        await self._stopping.wait()
        self._desk.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self._options.drain_seconds):
                await self._drain()
        self._desk.engine.fail_all("the server is shutting down")
        if self._desk.engine.fault:
            await asyncio.sleep(FAREWELL_SECONDS)

    async def _drain(self) -> None:
        if self.server_state.tasks and not self._desk.engine.fault:
            notice(f"finishing open requests, for up to {self._options.drain_seconds:g} s; signal again to stop now")
        while self.server_state.tasks and not (self._hurried or self._desk.engine.fault):
            await asyncio.sleep(0.05)
