"""Gives each request an id, which its response and its lines in the log carry."""

import secrets
import string
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotloop.core.logging import REQUEST_ID

REQUEST_ID_HEADER = "X-Request-Id"
MAX_ID_LENGTH = 128
_NAME = REQUEST_ID_HEADER.lower().encode()
_KEPT = string.punctuation.replace("[", "").replace("]", "")  # The log puts an id between square brackets.


class RequestIdMiddleware:
    """Takes the client's id, percent-encoded where need be and cut to `MAX_ID_LENGTH`, or else makes one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == _NAME), b"")
        request_id = quote(given[:MAX_ID_LENGTH], _KEPT)[:MAX_ID_LENGTH] or secrets.token_hex(8)
        REQUEST_ID.set(request_id)  # It lasts as long as the request's task, in which uvicorn logs any traceback.

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (_NAME, request_id.encode())]}
            await send(message)

        await self._app(scope, receive, send_with_id)
