"""Errors as HTTP statuses and bodies."""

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
    """Other errors are the request's fault, unless the machine has run out of something."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def too_many_waiting(most: int) -> StatusError:
    return StatusError(429, f"the limit of {most} waiting requests is reached; try again", "rate_limit_exceeded")


def status_of(error: HotloopError) -> int:
    return error.status if isinstance(error, StatusError) else 503 if isinstance(error, DeviceError) else 400


def error_body(error: HotloopError, anthropic: bool = False) -> Json:
    message, kind = str(error), _TYPES.get(status_of(error), "api_error" if anthropic else "server_error")
    if anthropic and isinstance(error, ContextError):  # agents match these words, and then shorten the conversation
        message = (
            "prompt is too long: "
            + ("{} tokens > {} maximum; ".format(*error.counts) if error.counts else "")
            + message
        )
    details = {
        "message": message.encode(errors="replace").decode(),
        "type": kind,
        "param": getattr(error, "param", None),
        "code": getattr(error, "code", None),
    }
    return {"type": "error", "error": details} if anthropic else {"error": details}
