"""Turns errors into HTTP statuses and bodies."""

from typing import Any, TypeAlias

from hotloop.core.errors import ContextError, DeviceError, HotloopError

Json: TypeAlias = dict[str, Any]

STOPPING = "the server is shutting down"
_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class StatusError(HotloopError):
    """An error that names its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class StreamedError(ContextError):
    """An error that the client expects as the events of a stream, rather than as a status."""

    def __init__(self, error: ContextError, events: list[Json]) -> None:
        super().__init__(str(error), error.param, error.counts)
        self.events = events


def too_many_waiting(limit: int) -> StatusError:
    return StatusError(429, f"the limit of {limit} waiting requests is reached; try again", "rate_limit_exceeded")


def status_of(error: HotloopError) -> int:
    """Returns the HTTP status. An error that names none blames the request, unless the device is the cause."""
    if isinstance(error, StatusError):
        return error.status
    return 503 if isinstance(error, DeviceError) else 400


def error_body(error: HotloopError) -> Json:
    """Returns the error in OpenAI's shape."""
    details = {
        "message": str(error).encode(errors="replace").decode(),
        "type": _TYPES.get(status_of(error), "server_error"),
        "param": getattr(error, "param", None),
        "code": getattr(error, "code", None),
    }
    return {"error": details}
