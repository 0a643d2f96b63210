"""One replica: an engine with the usual routes before it, which Ray calls in place of a web server."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from pathlib import Path

from ray import serve
from starlette.types import Message, Scope

from hotloop.cluster.loopback import keep_replica_port_on_loopback
from hotloop.cluster.metrics import labelled
from hotloop.cluster.notices import Notices
from hotloop.cluster.pacing import Pacer
from hotloop.cluster.wire import CAUSE_BEGINS, CAUSE_ENDS, Head, Piece, ProxiedRequest, Setup
from hotloop.core.errors import HotloopError
from hotloop.core.logging import printable
from hotloop.engine.client import EngineCoreClient
from hotloop.server.app import make_app
from hotloop.server.auth import route_of
from hotloop.server.protocols.base import Protocol
from hotloop.server.state import ServerState, open_server_state


class Replica:
    """Each call carries a `ticket`, which is for the router."""

    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]  # Ray awaits it
        keep_replica_port_on_loopback()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._resources, self._notices = ExitStack(), Notices()
        try:
            self._state = await asyncio.to_thread(self._load, setup)
        except (HotloopError, OSError) as error:
            self._resources.close()
            raise HotloopError(CAUSE_BEGINS + printable(str(error)) + CAUSE_ENDS) from None
        self._app = make_app(self._state)
        await self._state.engine.connect(on_death=lambda: None)

    def _load(self, setup: Setup) -> ServerState:
        stall = setup.limits.max_stall_seconds
        with self._notices.listening(), tempfile.TemporaryDirectory() as folder:
            engine = self._resources.enter_context(closing(EngineCoreClient(setup.model, setup.options, stall)))
            template = None
            if setup.chat_template is not None:
                template = Path(folder, "chat_template.jinja")
                template.write_text(setup.chat_template, "utf-8")
            return self._resources.enter_context(open_server_state(engine, setup.names, setup.limits, template))

    async def __del__(self) -> None:
        """Ray calls it once the open requests have ended. The engine then saves its prefix cache."""
        if hasattr(self, "_app"):
            self._state.engine.disconnect()
            await asyncio.sleep(0)  # for the socket to close
        self._resources.close()

    async def check_health(self) -> None:
        if self._state.engine.fault:
            raise HotloopError(self._state.engine.fault)

    async def notices(self, ticket: int) -> tuple[str, list[str]]:
        return self._name, self._notices.lines

    async def metrics(self, ticket: int) -> tuple[str, bytes | None]:
        return self._name, None if self._state.engine.fault else labelled(
            self._state.metrics.of(b"").registry, self._name
        )

    async def reset_cache(self, tenant: bytes, ticket: int) -> tuple[str, bool | None]:
        return self._name, None if self._state.engine.fault else await self._state.engine.reset_cache(tenant)

    async def answer(self, question: ProxiedRequest, ticket: int) -> AsyncIterator[Piece]:
        """Cancelling it aborts the request."""
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        answering = asyncio.create_task(self._call_app(question, pieces))
        answering.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) and not self._state.engine.fault:
                yield piece
            if self._state.engine.fault:  # in place of its error, since the front door may yet try another replica
                yield Piece(fault=self._state.engine.fault)
            else:
                answering.result()
        finally:
            answering.cancel()

    async def _call_app(self, question: ProxiedRequest, pieces: "asyncio.Queue[Piece | None]") -> None:
        scope: Scope = {"type": "http", "method": question.method, "path": question.path}
        scope.update(query_string=b"", headers=[], state={"tenant": question.tenant})
        unread, head, last = [question.body], None, b""
        pacer = Pacer(question.pause, lambda data: pieces.put_nowait(Piece(data)))

        async def receive() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            return await asyncio.Future[Message]()

        async def send(message: Message) -> None:
            """Each piece costs a call of Ray's, so a plain answer is one, and the front door keeps streams alive."""
            nonlocal head, last
            if "status" in message:
                head = Head(message["status"], message["headers"], route_of(scope))
                if head.headers == Protocol.stream_headers:
                    pieces.put_nowait(Piece(head=head))
                    head = None
            elif not message.get("more_body"):
                last = message["body"]
            elif data := message["body"].removeprefix(Protocol.keep_alive):
                pacer.put(data)

        await self._app(scope, receive, send)
        pieces.put_nowait(Piece(pacer.close() + last, head, scope["state"].get("summary", "")))
