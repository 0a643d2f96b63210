"""Sends a streamed answer to its client, through a buffer, so that a slow client never holds up the engine."""

import asyncio
from typing import Any

from starlette.types import Receive, Send

from hotloop.server.protocols.base import Protocol

KEEP_ALIVE_SECONDS = 2.0
DROPPED, LEFT = "dropped, as the client had stopped reading", "the client left"


class EventStream:
    """A buffer of encoded events. `put` never waits, and `send_all` sends whatever has gathered in one write."""

    def __init__(self, protocol_type: type[Protocol[Any]], max_unread_mb: float) -> None:
        self._protocol_type, self._max_unread = protocol_type, max_unread_mb * 2**20
        self._unsent, self._changed = bytearray(), asyncio.Event()
        self._sending = self._quiet = self._ended = False

    def put(self, data: bytes) -> bool:
        """Queues the data. Returns False if the client has stopped reading, and should be dropped."""
        if self._sending and len(self._unsent) > self._max_unread:
            self._unsent.clear()
            return False
        self._unsent += data
        self._changed.set()
        return True

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    async def send_all(self, send: Send) -> None:
        """Sends the headers, and then the data as it comes, until the stream has ended."""
        await send({"type": "http.response.start", "status": 200, "headers": self._protocol_type.stream_headers})
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS / 2, self._keep_alive)
        try:
            more = True
            while more:
                await self._changed.wait()
                self._changed.clear()
                data, more = bytes(self._unsent), not self._ended
                self._unsent.clear()
                self._quiet, self._sending = False, True
                await send({"type": "http.response.body", "body": data, "more_body": more})
                self._sending = False
        finally:
            self._timer.cancel()

    def _keep_alive(self) -> None:
        """Breaks the silence of a long prefill, since proxies and clients give up on a silent connection."""
        if self._quiet and not (self._ended or self._sending):
            self.put(self._protocol_type.keep_alive)
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS / 2, self._keep_alive)


async def disconnection(receive: Receive) -> None:
    """Returns once the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass
