"""Carries one request between its client and the engine, until either has finished or gone."""

import asyncio
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotloop.core.errors import HotloopError
from hotloop.engine.client import EngineCoreClient
from hotloop.engine.request import EngineOutput
from hotloop.server.metrics import TenantMetrics, Timeline
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.errors import Json, StatusError, status_of
from hotloop.server.replies import json_response
from hotloop.server.streaming import DROPPED, LEFT, EventStream, disconnection


class RequestHandler(Response):
    """The response to a prepared request. Sending it submits the request, if `check_room` does not refuse that."""

    def __init__(
        self,
        protocol: Protocol[Any],
        engine: EngineCoreClient,
        metrics: TenantMetrics,
        check_room: Callable[[], None],
        arrived: float,
    ) -> None:
        super().__init__()
        self._protocol, self._engine, self._check_room, self._arrived = protocol, engine, check_room, arrived
        self._timelines = [Timeline(metrics, request, arrived) for request in protocol.requests]
        self._unfinished, self._is_stream = len(protocol.requests), protocol.body.stream
        self._error: HotloopError | None = None
        self._stream, self._over = EventStream(protocol.model.limits.max_unread_mb), asyncio.Event()
        self._outcome = LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_room()
        self._write(self._protocol.opening() if self._is_stream else ())
        answer = self._stream.send_all(send) if self._is_stream else self._send_whole(scope, receive, send)
        self._answering, leaving = asyncio.create_task(answer), asyncio.create_task(disconnection(receive))
        for task in self._answering, leaving:
            task.add_done_callback(lambda _: self._over.set())
        try:
            with self._engine.submitted(self._protocol.requests, self):
                await self._over.wait()
            await asyncio.wait([self._answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if self._answering.done() and not self._answering.cancelled():
                self._answering.result()
        finally:
            self._answering.cancel()
            leaving.cancel()
            for timeline in self._timelines:
                timeline.end()
            scope["state"]["summary"] = self._summary()

    def update(self, position: int, output: EngineOutput) -> None:
        if self._over.is_set():
            return
        self._timelines[position].update(output)
        if not output.unfinished:
            self._unfinished -= 1
        try:
            self._write(self._protocol.take(position, output))
            if not self._unfinished:
                self._end("finished", self._protocol.closing() if self._is_stream else ())
        except HotloopError as error:
            self._fail(error)
        except Exception:  # A bug in one answer must not take the other requests with it.
            traceback.print_exc()
            self._fail(StatusError(500, "hotloop failed to write this answer; its log has the cause"))

    def fail(self, cause: str) -> None:
        if not self._over.is_set():
            self._fail(StatusError(503, cause))

    def _fail(self, error: HotloopError) -> None:
        self._error = error
        self._end("failed", self._protocol.failure(error) if self._is_stream else ())

    def _end(self, outcome: str, events: Iterable[Json]) -> None:
        if not self._over.is_set():
            self._outcome = outcome
            self._write(events)
            self._queue(self._protocol.end_of_stream)
            self._stream.end()
            self._over.set()

    def _write(self, events: Iterable[Json]) -> None:
        for event in events:
            self._queue(self._protocol.encode_event(event))

    def _queue(self, data: bytes) -> None:
        if not self._stream.put(data):
            self._outcome = DROPPED
            self._over.set()
            self._answering.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._over.wait()
        if self._error:
            await json_response(self._protocol.encode_error(self._error), status_of(self._error))(scope, receive, send)
        elif not self._unfinished:
            await json_response(self._protocol.response())(scope, receive, send)

    def _summary(self) -> str:
        own, first = self._protocol, self._timelines[0].first_token
        counts = f"{own.prompt_tokens} prompt tokens ({own.cached_tokens} cached), {own.generated_tokens} generated"
        wait = f"the first after {first - self._arrived:.2f} s, " if first else ""
        return f"{own.id}, {counts}, {wait}{self._outcome}"
