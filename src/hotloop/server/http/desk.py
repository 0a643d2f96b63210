"""Takes requests in: reads bodies within the limits, does slow work off the event loop, and pushes back."""

import asyncio
import codecs
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from hotloop.core.errors import InputError, reason
from hotloop.core.nesting import check_nesting
from hotloop.engine.remote import RemoteEngine
from hotloop.server.call import Call
from hotloop.server.errors import StatusError
from hotloop.server.http.exchange import Exchange
from hotloop.server.http.metrics import Metrics
from hotloop.server.model import ServedModel

T = TypeVar("T")

BODIES_AT_ONCE = 8  # of the largest size
SILENT_SECONDS = 60  # in the midst of a body
_HIGH, _LOW = rb"\\u[dD][89abAB]\w\w", rb"\\u[dD][c-fC-F]\w\w"
_HALF = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH, _LOW, _LOW, _HIGH))


class Desk:
    def __init__(self, engine: RemoteEngine, model: ServedModel) -> None:
        self.engine, self.model, self.metrics = engine, model, Metrics(engine, model.names[0])
        self.draining = False
        self._preparing = self._body_bytes = 0
        # Apart, so that slow schemas wait only for each other.
        self._readers, self._compilers = ThreadPoolExecutor(4, "hotloop-read"), ThreadPoolExecutor(8, "hotloop-schema")

    def close(self) -> None:
        for pool in self._readers, self._compilers:
            pool.shutdown(cancel_futures=True)

    def check_health(self) -> None:
        if self.engine.fault or self.draining:
            raise StatusError(503, self.engine.fault or "the server is shutting down")

    def check_room(self, requests: int, preparing: int = 0) -> None:
        if self.engine.fault:
            raise StatusError(503, self.engine.fault)
        most, seats = self.model.limits.max_waiting, self.model.intake.capacity.sequences
        if (others := self.engine.open_requests + preparing) and others + requests > most + seats:
            raise StatusError(429, f"the limit of {most} waiting requests is reached; try again", "rate_limit_exceeded")

    async def exchange(self, request: Request, kind: type[Call[Any]]) -> Exchange:
        arrived = time.monotonic()
        self.check_health()
        self.check_room(1, self._preparing)
        self._preparing += 1
        try:
            call = await self.with_body(request, kind)
            if call.untried:
                await asyncio.wrap_future(self._compilers.submit(self.model.try_grammar, *call.untried))
        finally:
            self._preparing -= 1
        return Exchange(self, call, arrived)

    async def with_body(self, request: Request, work: Callable[[ServedModel, object], T]) -> T:
        most, pieces, size = int(self.model.limits.max_body_mb * 2**20), [], 0
        too_large = StatusError(413, f"the body is over the limit of {most} bytes", "request_too_large")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            more = True
            while more:
                piece, more = await _next_piece(request)
                pieces.append(piece)
                size += len(piece)
                self._body_bytes += len(piece)
                if size > most:
                    raise too_large
                if self._body_bytes > BODIES_AT_ONCE * most:
                    raise StatusError(429, "too many large bodies are arriving; try again", "rate_limit_exceeded")
            return await asyncio.wrap_future(self._readers.submit(lambda: work(self.model, self._parse(pieces))))
        finally:
            self._body_bytes -= size

    def _parse(self, pieces: list[bytes]) -> object:
        data = b"".join(pieces).removeprefix(codecs.BOM_UTF8)
        pieces.clear()
        try:
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell saves a file for curl
                data = data.decode("utf-16").encode()
            check_nesting(data, self.model.limits.max_json_depth)
            return msgspec.json.decode(_with_whole_characters(data))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"the body is not valid JSON: {reason(error)}", "body") from None


def _with_whole_characters(data: bytes) -> bytes:
    """JavaScript cuts text between the halves of an emoji, and an agent would then resend that half for ever."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    parked = data.replace(b"\\\\", b"\0")  # a NUL is not valid JSON, so it can stand for an escaped backslash
    return data if b"\0" in data else _HALF.sub(rb"\\ufffd", parked).replace(b"\0", b"\\\\")


async def _next_piece(request: Request) -> tuple[bytes, bool]:
    """And whether more follows."""
    try:
        async with asyncio.timeout(SILENT_SECONDS):
            message = await request.receive()
    except TimeoutError:
        raise InputError(f"nothing more of the body came for {SILENT_SECONDS} s", "body") from None
    if message["type"] != "http.request":
        raise InputError("the client left before its body had come", "body")
    return message.get("body", b""), message.get("more_body", False)
