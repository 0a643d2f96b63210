"""Takes requests in: reads bodies within the limits, does slow work off the event loop, and pushes back."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request

from hotloop.config import RequestLimits
from hotloop.engine.client import EngineCoreClient
from hotloop.server.body import Bodies
from hotloop.server.handler import RequestHandler
from hotloop.server.metrics import Metrics
from hotloop.server.model import ServedModel
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.errors import STOPPING, StatusError, too_many_waiting

T = TypeVar("T")


class _Allowance:
    """What one tenant's requests use on their way to the engine. No other tenant can take any of it."""

    def __init__(self, limits: RequestLimits) -> None:
        self.bodies, self.preparing = Bodies(limits), 0
        # Apart, so that slow schemas wait only for each other.
        self.readers, self.compilers = ThreadPoolExecutor(4, "hotloop-read"), ThreadPoolExecutor(8, "hotloop-schema")


class ServerState:
    def __init__(self, engine: EngineCoreClient, model: ServedModel) -> None:
        self.engine, self.model, self.metrics = engine, model, Metrics(engine, model.names[0])
        self.draining = False
        self._allowances: dict[bytes, _Allowance] = defaultdict(lambda: _Allowance(model.limits))

    def close(self) -> None:
        for allowance in self._allowances.values():
            for pool in allowance.readers, allowance.compilers:
                pool.shutdown(cancel_futures=True)

    @property
    def name(self) -> str:
        return self.model.names[0]

    @property
    def fault(self) -> str | None:
        return self.engine.fault

    async def connect(self, on_death: Callable[[], None]) -> None:
        await self.engine.connect(on_death)

    def disconnect(self) -> None:
        self.engine.disconnect()

    def fail_all(self, cause: str) -> None:
        self.engine.fail_all(cause)

    def check_health(self) -> None:
        if self.engine.fault or self.draining:
            raise StatusError(503, self.engine.fault or STOPPING)

    def check_room(self, tenant: bytes, requests: int, preparing: int = 0) -> None:
        if self.engine.fault:
            raise StatusError(503, self.engine.fault)
        most, max_num_seqs = self.model.limits.max_waiting, self.model.capacity.sequences
        if (others := self.engine.open_requests[tenant] + preparing) and others + requests > most + max_num_seqs:
            raise too_many_waiting(most)

    async def handler(self, request: Request, kind: type[Protocol[Any]]) -> RequestHandler:
        """Reads and prepares a request, and returns the response that will run it."""
        arrived, tenant = time.monotonic(), request.state.tenant
        own = self._allowances[tenant]
        self.check_health()
        self.check_room(tenant, 1, own.preparing)
        own.preparing += 1
        try:
            protocol = await self.with_body(request, partial(kind, tenant=tenant))
            if try_grammar := protocol.generation.try_grammar:
                await asyncio.wrap_future(own.compilers.submit(try_grammar))
        finally:
            own.preparing -= 1
        check_room = partial(self.check_room, tenant, len(protocol.requests))
        return RequestHandler(protocol, self.engine, self.metrics.of(tenant), check_room, arrived)

    async def with_body(self, request: Request, work: Callable[[ServedModel, object], T]) -> T:
        own = self._allowances[request.state.tenant]
        async with own.bodies.read(request) as pieces:
            return await asyncio.wrap_future(own.readers.submit(lambda: work(self.model, own.bodies.parse(pieces))))
