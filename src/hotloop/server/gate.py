"""Stands in for the server's application while the model loads."""

import asyncio
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from hotloop.server.handler import error_response
from hotloop.server.protocols.errors import STOPPING, StatusError

MAX_HELD = 4096  # Held requests have not shown an API key yet, so their number needs a limit.
_LOADING = StatusError(503, "the model is loading; try again", "model_loading")


class Gate:
    """Holds requests until it is opened, but answers those for `probe_paths` with a 503 at once."""

    def __init__(self, probe_paths: Collection[str]) -> None:
        self._probe_paths, self._decided, self._num_held = probe_paths, asyncio.Event(), 0
        self._app: ASGIApp | None = None

    def open(self, app: ASGIApp) -> None:
        """Passes the held requests to the application, and all later ones too."""
        self._app = app
        self._decided.set()

    def give_up(self) -> None:
        """Refuses the held requests, since no application will come."""
        self._decided.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._decided.is_set():
            if scope["path"] in self._probe_paths or self._num_held >= MAX_HELD:
                return await error_response(_LOADING, scope["path"])(scope, receive, send)
            self._num_held += 1
            await self._decided.wait()
        app = self._app or error_response(StatusError(503, STOPPING), scope["path"])
        return await app(scope, receive, send)
