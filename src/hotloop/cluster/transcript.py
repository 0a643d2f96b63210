"""Follows a stream as it passes, just closely enough to start it afresh or to end it in its protocol's way."""

import msgspec

from hotloop.core.errors import HotloopError
from hotloop.server.protocols.routes import PROTOCOLS


class Transcript:
    def __init__(self, path: str) -> None:
        self._kind = PROTOCOLS[path]
        self.has_begun = False  # whether the client has been given an event
        self._opening, self._events = b"", 0

    def passed(self, data: bytes) -> bytes:
        """What the client gets of it now. An opening waits for the first token, as another replica's would differ."""
        if self._kind.num_opening_events:
            self._events += data.count(b"\ndata: ")
            if not self.has_begun:
                self._opening += data
                data = self._opening if self._events > self._kind.num_opening_events else b""
        self.has_begun = self.has_begun or bool(data)
        return data

    def failure(self, error: HotloopError) -> bytes:
        lines = self._opening.splitlines()
        opening = [msgspec.json.decode(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
        events = b"".join(map(self._kind.encode_event, self._kind.failure(error, opening, self._events)))
        return (b"" if self.has_begun else self._opening) + events + self._kind.end_of_stream
