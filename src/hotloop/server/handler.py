"""Carries one call between its client and the engine, until either has finished or gone."""

import asyncio
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotloop.core.errors import HotloopError
from hotloop.engine.messages import Update
from hotloop.server.metrics import Timeline
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.errors import Json, StatusError
from hotloop.server.replies import error_response, json_response
from hotloop.server.streaming import DONE, DROPPED, LEFT, EventStream, disconnection, encoded

if TYPE_CHECKING:
    from hotloop.server.state import ServerState


class RequestHandler(Response):
    def __init__(self, state: "ServerState", call: Protocol[Any], arrived: float) -> None:
        super().__init__()
        self._state, self._call, self._arrived = state, call, arrived
        self._timelines = [Timeline(state.metrics, request, arrived) for request in call.requests]
        self._unfinished = sum(request.unfinished for request in call.requests)
        self._error: HotloopError | None = None
        self._stream, self._over = EventStream(state.model.limits.max_unread_mb), asyncio.Event()
        self._outcome = LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call
        self._state.check_room(call.requests[0].tenant, len(call.requests))
        self._write(call.opening() if call.body.stream else ())
        self._answering = asyncio.create_task(
            self._stream.send_all(send) if call.body.stream else self._plain(scope, receive, send)
        )
        leaving = asyncio.create_task(disconnection(receive))
        for task in self._answering, leaving:
            task.add_done_callback(lambda _: self._over.set())
        try:
            with self._state.engine.submitted(call.requests, self):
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

    def update(self, position: int, update: Update) -> None:
        if self._over.is_set():
            return
        call, request = self._call, self._call.requests[position]
        if update.beginning:
            request.cached_tokens = update.beginning.cached_tokens
            request.prompt_logprobs = update.beginning.prompt_logprobs
        self._timelines[position].update(update)
        ended = sum(piece.finish_reason is not None for piece in update.pieces)
        request.unfinished -= ended
        self._unfinished -= ended
        try:
            for piece in update.pieces:
                self._write(call.take(position, piece))
            if not self._unfinished:
                self._end("finished", call.closing() if call.body.stream else ())
        except HotloopError as error:
            self._fail(error)
        except Exception:  # it must not take the other calls with it
            traceback.print_exc()
            self._fail(StatusError(500, "hotloop failed to write this answer; its log has the cause"))

    def fail(self, cause: str) -> None:
        if not self._over.is_set():
            self._fail(StatusError(503, cause))

    def _fail(self, error: HotloopError) -> None:
        self._error = error
        self._end("failed", self._call.failure(error) if self._call.body.stream else ())

    def _end(self, outcome: str, events: Iterable[Json]) -> None:
        if not self._over.is_set():
            self._outcome = outcome
            self._write(events)
            self._queue(b"" if self._call.names_events else DONE)
            self._stream.end()
            self._over.set()

    def _write(self, events: Iterable[Json]) -> None:
        for event in events:
            self._queue(encoded(event, self._call.names_events))

    def _queue(self, data: bytes) -> None:
        if not self._stream.put(data):
            self._outcome = DROPPED
            self._over.set()
            self._answering.cancel()

    async def _plain(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._over.wait()
        if self._error or not self._unfinished:
            reply = error_response(self._error, scope["path"]) if self._error else json_response(self._call.response())
            await reply(scope, receive, send)

    def _summary(self) -> str:
        call, first = self._call, self._timelines[0].first_token
        counts = f"{call.prompt_tokens} prompt tokens ({call.cached_tokens} cached), {call.generated_tokens} generated"
        return (
            f"{call.id}, {counts}, {f'the first after {first - self._arrived:.2f} s, ' if first else ''}{self._outcome}"
        )
