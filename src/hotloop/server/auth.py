"""What every request passes first: the API key, the checks against other sites' pages, and the log."""

import hashlib
import hmac
import ipaddress
import time
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotloop.config import ServerOptions
from hotloop.core.errors import brief
from hotloop.core.logging import notice
from hotloop.server.keys import tenant_of
from hotloop.server.protocols.errors import StatusError
from hotloop.server.replies import error_response

_POLLED = "/health", "/metrics"
_METHODS = "GET", "HEAD", "POST"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def route_of(scope: Scope) -> str:
    """Only known routes are named: a path can hold anything, and each label costs memory."""
    return getattr(scope.get("route"), "path", "other")


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that the time tells nothing even of their length."""
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()


class AuthMiddleware:
    def __init__(
        self, app: ASGIApp, options: ServerOptions, on_loopback: bool, open_paths: Collection[str], answers: Counter
    ) -> None:
        self._app, self._options, self._open_paths, self._answers = app, options, open_paths, answers
        self._keys, self._on_loopback = [_digest(key) for key in options.api_key], on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, state = time.monotonic(), 499, scope.setdefault("state", {})  # nginx's for a client that left

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            key = self._key_in(headers)
            state["tenant"], refusal = tenant_of(key) if key else b"", None if key else self._refusal(scope, headers)
            await (error_response(refusal, scope["path"]) if refusal else self._app)(scope, receive, noting)
        finally:
            route = state.get("route") or route_of(scope)
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._answers.labels(route, method, f"{status // 100}xx").inc()
            if self._options.log_requests and not (status == 200 and route in _POLLED):
                summary = f": {state['summary']}" if "summary" in state else ""
                client = (scope.get("client") or ["-"])[0]
                notice(f"{client} {method} {scope['path'][:80]} {status} in {time.monotonic() - start:.2f} s{summary}")

    def _refusal(self, scope: Scope, headers: Headers) -> StatusError | None:
        """Judges a request that has no valid key."""
        if self._keys:
            if scope["path"] in self._open_paths:
                return None
            return StatusError(401, "the API key is missing or wrong; send it as a bearer token", "invalid_api_key")
        return self._foreigner(headers.get("host", "localhost"), headers.get("origin")) if self._on_loopback else None

    def _key_in(self, headers: Headers) -> bytes | None:
        """Returns the digest of the valid key that was sent, if any. A bearer token goes before `x-api-key`."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        digests = [_digest(text.encode("latin-1").decode(errors="surrogateescape")) for text in offered]
        valid = [key for digest in digests for key in self._keys if hmac.compare_digest(digest, key)]
        return valid[0] if valid else None

    def _foreigner(self, host: str, origin: str | None) -> StatusError | None:
        """Any page in the user's browser can post to loopback, and a name that it controls can lead there."""
        hosts, origins, name = self._options.allowed_hosts, self._options.allowed_origins, ""
        with suppress(ValueError):
            name = urlsplit("//" + host).hostname or ""
        if not (is_loopback(name) or {"*", name, host.lower()} & {allowed.lower() for allowed in hosts}):
            return StatusError(401, f"the host {brief(host)} is foreign; set --api-key, or add it to --allowed-hosts")
        if origin is not None and origin.partition("://")[2] != host and not {"*", origin} & {*origins}:
            remedy = "set --api-key, or add it to --allowed-origins"
            return StatusError(401, f"the origin {brief(origin)} is foreign; {remedy}")
        return None
