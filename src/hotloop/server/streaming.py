"""Server-sent events on their way to a client."""

import asyncio

import msgspec
from starlette.types import Receive, Send

from hotloop.server.protocols.errors import Json

KEEP_ALIVE, KEEP_ALIVE_SECONDS = b": keep-alive\n\n", 2.0
DONE = b"data: [DONE]\n\n"  # ends a stream whose events have no names
DROPPED, LEFT = "dropped, as the client had stopped reading", "the client left"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def encoded(event: Json, named: bool) -> bytes:
    name = b"event: %b\n" % event["type"].encode() if named else b""
    return b"%bdata: %b\n\n" % (name, _on_one_line(msgspec.json.encode(event)))


class EventStream:
    """Whoever fills it never waits for the client."""

    def __init__(self, max_unread_mb: float) -> None:
        self._most_unread = max_unread_mb * 2**20
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._news = asyncio.Event()
        self._sending = self._quiet = self._ended = False

    def put(self, data: bytes) -> bool:
        """False if the client has stopped reading, and should be dropped."""
        if self._sending and self._unsent_bytes > self._most_unread:
            self._unsent.clear()
            return False
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        self._news.set()
        return True

    def end(self) -> None:
        self._ended = True
        self._news.set()

    async def send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS / 2, self._keep_alive)
        try:
            more = True
            while more:
                await self._news.wait()
                self._news.clear()
                data, more = b"".join(self._unsent), not self._ended
                self._unsent, self._unsent_bytes, self._quiet, self._sending = [], 0, False, True
                await send({"type": "http.response.body", "body": data, "more_body": more})
                self._sending = False
        finally:
            self._timer.cancel()

    def _keep_alive(self) -> None:
        """Proxies and clients give up on a silent connection, and a long prefill is silent."""
        if self._quiet and not (self._ended or self._sending):
            self.put(KEEP_ALIVE)
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS / 2, self._keep_alive)


def _on_one_line(data: bytes) -> bytes:
    """JSON allows these in strings, but some clients split lines as Python's `splitlines` does."""
    for character in () if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
