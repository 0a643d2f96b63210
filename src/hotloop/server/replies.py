"""Whole HTTP responses."""

import msgspec
from starlette.responses import Response

from hotloop.core.errors import HotloopError
from hotloop.server.protocols.errors import error_body, status_of

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def error_response(error: HotloopError, path: str) -> Response:
    return json_response(error_body(error, anthropic=path.startswith("/v1/messages")), status_of(error))
