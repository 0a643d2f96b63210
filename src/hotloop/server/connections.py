"""Closes connections whose clients never get as far as a request."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 25  # With the wait for a body that then never comes, a silent client is closed within a minute.


class TimedProtocol(H11Protocol):
    """An HTTP connection that limits the time until a request's headers are in, which uvicorn's does not."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timer(running=True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._set_timer(running=not self.cycle or self.cycle.response_complete)

    def on_response_complete(self) -> None:
        """Restarts the timer if the request was answered, with an error, before its body was in."""
        is_unfinished = self.cycle.more_body
        super().on_response_complete()
        self._set_timer(running=is_unfinished and self.cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_timer(running=False)
        super().connection_lost(exc)

    def _set_timer(self, running: bool) -> None:
        """Starts or stops the timer. One that runs goes on, so a client gains nothing by a byte now and then."""
        if running:
            self._timer = self._timer or self.loop.call_later(HEADER_SECONDS, self.transport.abort)
        elif self._timer:
            self._timer.cancel()
            self._timer = None
