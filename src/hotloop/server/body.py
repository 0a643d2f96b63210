"""Reads and parses request bodies within the limits."""

import asyncio
import codecs
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from starlette.requests import Request

from hotloop.config import RequestLimits
from hotloop.core.errors import InputError, reason
from hotloop.core.nesting import check_nesting
from hotloop.server.protocols.errors import StatusError

BODIES_AT_ONCE = 8  # of the largest size
SILENT_SECONDS, SLOWEST_RATE = 30, 1000  # A body may pause for that long, and must average that many bytes a second.
MAX_HALVES = 1 << 16  # of characters, that are replaced; a body with more is not valid JSON
_HIGH, _LOW = rb"\\u[dD][89abAB]\w\w", rb"\\u[dD][c-fC-F]\w\w"
_HALF = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH, _LOW, _LOW, _HIGH))


class Bodies:
    def __init__(self, limits: RequestLimits) -> None:
        self._limits, self._held = limits, 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[list[bytes]]:
        """Yields the body's pieces. They count against the limit on all bodies until the block ends."""
        most, pieces, size = int(self._limits.max_body_mb * 2**20), [], 0
        too_large = StatusError(413, f"the body is over the limit of {most} bytes", "request_too_large")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            more, start = True, time.monotonic()
            while more:
                piece, more = await _next_piece(request, min(0.0, start + size / SLOWEST_RATE - time.monotonic()))
                pieces.append(piece)
                size += len(piece)
                self._held += len(piece)
                if size > most:
                    raise too_large
                if self._held > BODIES_AT_ONCE * most:
                    raise StatusError(429, "too many large bodies are arriving; try again", "rate_limit_exceeded")
            yield pieces
        finally:
            self._held -= size

    def parse(self, pieces: list[bytes]) -> object:
        """Empties `pieces`, so that a large body is not held twice."""
        data = b"".join(pieces).removeprefix(codecs.BOM_UTF8)
        pieces.clear()
        try:
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell saves a file for curl
                data = data.decode("utf-16").encode()
            check_nesting(data, self._limits.max_json_depth)
            return msgspec.json.decode(_with_whole_characters(data))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"the body is not valid JSON: {reason(error)}", "body") from None


def _with_whole_characters(data: bytes) -> bytes:
    """JavaScript cuts text between the halves of an emoji, and an agent would then resend that half for ever."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    parked = data.replace(b"\\\\", b"\0")  # a NUL is not valid JSON, so it can stand for an escaped backslash
    return data if b"\0" in data else _HALF.sub(rb"\\ufffd", parked, MAX_HALVES).replace(b"\0", b"\\\\")


async def _next_piece(request: Request, lead: float) -> tuple[bytes, bool]:
    """Returns a piece, and whether more follows. `lead` is negative for a body that has been coming too slowly."""
    try:
        async with asyncio.timeout(SILENT_SECONDS + lead):
            message = await request.receive()
    except TimeoutError:
        raise InputError("the body stopped coming, or came too slowly", "body") from None
    if message["type"] != "http.request":
        raise InputError("the client left before its body had come", "body")
    return message.get("body", b""), message.get("more_body", False)
