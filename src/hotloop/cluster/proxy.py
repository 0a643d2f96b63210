"""Carries one request to a replica and its answer back. While the client has none of it, another replica may try."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from ray.exceptions import RayTaskError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotloop.cluster.application import RAY_ERRORS
from hotloop.cluster.balancer import Ticket
from hotloop.cluster.transcript import Transcript
from hotloop.cluster.wire import Head, Piece, ProxiedRequest
from hotloop.server.handler import error_response
from hotloop.server.protocols.errors import StatusError
from hotloop.server.protocols.routes import protocol_at
from hotloop.server.streaming import DROPPED, LEFT, EventStream, disconnection

if TYPE_CHECKING:
    from hotloop.cluster.router import Router

ATTEMPTS = 3  # few, since the request itself may be what kills replicas


class _SetbackError(Exception):
    """This replica cannot answer, but another might."""

    def __init__(self, error: StatusError) -> None:
        self.error = error


class Proxy:
    def __init__(self, door: "Router", question: ProxiedRequest, marks: Sequence[int]) -> None:
        self._door, self._question, self._marks = door, question, marks
        self._stream = EventStream(protocol_at(question.path), door.limits.max_unread_mb)
        self._transcript: Transcript | None = None  # once the client has been promised a stream
        self._reply: asyncio.Future[Response | None] = asyncio.Future()  # None is that stream
        self._ticket: Ticket | None = None
        self._route: str | None = None
        self._summary, self._is_over = LEFT, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._asking = asyncio.create_task(self._ask())
        self._answering = asyncio.create_task(self._answer(scope, receive, send))
        tasks = self._asking, self._answering, asyncio.create_task(disconnection(receive))
        self._asking.add_done_callback(self._end_if_crashed)
        try:
            await asyncio.wait(tasks[1:], return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and not task.cancelled():
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            replica = f"replica {self._ticket.replica}" if self._ticket and self._ticket.replica else ""
            scope["state"]["summary"] = ", ".join(filter(None, [replica, self._summary]))
            scope["state"].setdefault("route", self._route)

    def _end_if_crashed(self, asking: asyncio.Task[None]) -> None:
        if asking.cancelled() or asking.exception():
            self.fail(StatusError(500, "hotloop failed to relay this answer; its log has the cause"))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await asyncio.shield(self._reply)
        await (reply(scope, receive, send) if reply else self._stream.send_all(send))

    def fail(self, error: StatusError) -> None:
        if self._is_over:
            return
        if self._transcript:
            self._stream.put(self._transcript.failure(error))
        else:
            self._reply.set_result(error_response(error, self._question.path))
        self._end(f"failed: {error}")
        self._asking.cancel()

    def _end(self, summary: str) -> None:
        self._summary, self._is_over = summary, True
        self._stream.end()

    async def _ask(self) -> None:
        balancer, tried = self._door.balancer, set[str]()
        for attempt in range(1, ATTEMPTS + 1):
            with balancer.ticket(self._marks, tried) as self._ticket:
                try:
                    await self._attempt(self._ticket)
                    return
                except _SetbackError as setback:
                    error = setback.error
                tried.add(self._ticket.replica or "")
            all_are_full = error.status == 429 and tried.issuperset(balancer.replicas)
            if all_are_full or attempt == ATTEMPTS or (self._transcript and self._transcript.has_begun):
                self.fail(error)
                return
            self._door.metrics.retries.inc()

    async def _attempt(self, ticket: Ticket) -> None:
        pieces: Any = self._door.streaming.answer.remote(self._question, ticket=ticket.number)
        is_complete = False
        try:
            async for piece in pieces:
                if piece.fault:
                    self._door.give_up(ticket.replica or "", piece.fault)
                    raise _SetbackError(_lost(piece.fault))
                self._take(piece)
                if self._is_over:
                    is_complete = piece.summary is not None
                    return
            raise _SetbackError(_lost("its answer broke off"))
        except RayTaskError:
            self.fail(StatusError(500, "hotloop failed to write this answer; the replica's log has the cause"))
        except RAY_ERRORS:
            if not self._is_over and not _is_cancelled():
                raise _SetbackError(_lost("its process or its node has gone")) from None
        finally:
            if not is_complete:
                pieces.cancel()

    def _take(self, piece: Piece) -> None:
        if piece.head:
            self._route = piece.head.route
            if piece.head.headers != protocol_at(self._question.path).stream_headers:
                self._take_whole(piece.head, piece)
                return
            if not self._transcript:
                self._reply.set_result(None)
            self._transcript = Transcript(self._question.path)
        assert self._transcript
        if (data := self._transcript.passed(piece.data)) and not self._stream.put(data):
            self._end(DROPPED)
            self._answering.cancel()
        elif piece.summary is not None:
            self._end(piece.summary)

    def _take_whole(self, head: Head, piece: Piece) -> None:
        if head.status == 429 or self._transcript:
            details = msgspec.json.decode(piece.data)["error"]
            raise _SetbackError(StatusError(head.status, details["message"], details["code"], details["param"]))
        reply = Response(piece.data, head.status)
        reply.raw_headers = head.headers
        self._reply.set_result(reply)
        self._end(piece.summary or "")


def _lost(cause: str) -> StatusError:
    return StatusError(503, f"the replica that had this request was lost: {cause}; try again", "replica_lost")


def _is_cancelled() -> bool:
    """Ray may turn a task's cancellation into an error of its own."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())
