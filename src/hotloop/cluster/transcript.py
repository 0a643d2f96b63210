"""Follows a stream as it passes, just closely enough to start it afresh or to end it in its protocol's way."""

from itertools import count

import msgspec

from hotloop.core.errors import HotloopError
from hotloop.server.protocols.anthropic import MessagesProtocol
from hotloop.server.protocols.errors import error_body
from hotloop.server.protocols.responses import ResponsesProtocol, failure_events
from hotloop.server.protocols.routes import PROTOCOLS
from hotloop.server.streaming import DONE, encoded

_OPENING_EVENTS = 2  # with which a response announces its id, before it has a token


class Transcript:
    def __init__(self, path: str) -> None:
        self._kind = PROTOCOLS[path]
        self.has_begun = False  # whether the client has been given an event
        self._opening, self._events = b"", 0

    def passed(self, data: bytes) -> bytes:
        """What the client gets of it now. An opening waits for the first token, as another replica's would differ."""
        if self._kind is ResponsesProtocol:
            self._events += data.count(b"\ndata: ")
            if not self.has_begun:
                self._opening += data
                data = self._opening if self._events > _OPENING_EVENTS else b""
        self.has_begun = self.has_begun or bool(data)
        return data

    def failure(self, error: HotloopError) -> bytes:
        if self._kind is MessagesProtocol:
            return encoded(error_body(error, anthropic=True), named=True)
        if self._kind is not ResponsesProtocol:
            return encoded(error_body(error), named=False) + DONE
        created = self._opening.partition(b"\ndata: ")[2].partition(b"\n")[0]
        events = failure_events(msgspec.json.decode(created)["response"] if created else {}, count(self._events), error)
        return (b"" if self.has_begun else self._opening) + b"".join(encoded(event, named=True) for event in events)
