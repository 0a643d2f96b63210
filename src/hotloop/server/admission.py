"""Admission control: each tenant's share of the queue, of memory for bodies, and of threads for slow work."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request

from hotloop.config import RequestLimits
from hotloop.engine.client import EngineCoreClient
from hotloop.server.body import Bodies
from hotloop.server.model import ServedModel
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.errors import STOPPING, StatusError, too_many_waiting

T = TypeVar("T")


class _Quota:
    """What one tenant's requests use on their way to the engine. No other tenant can take any of it."""

    def __init__(self, limits: RequestLimits) -> None:
        self.bodies, self.num_preparing = Bodies(limits), 0
        # Grammars have their own threads, so that slow schemas wait only for each other.
        self.readers, self.compilers = ThreadPoolExecutor(4, "hotloop-read"), ThreadPoolExecutor(8, "hotloop-schema")


class Admission:
    """Lets requests in while the engine is healthy and has room, and prepares them off the event loop."""

    def __init__(self, engine: EngineCoreClient, model: ServedModel) -> None:
        self._engine, self._model, self._draining = engine, model, False
        self._quotas: dict[bytes, _Quota] = defaultdict(lambda: _Quota(model.limits))

    def drain(self) -> None:
        """Refuses new requests from now on. Those that are open may finish."""
        self._draining = True

    def close(self) -> None:
        for quota in self._quotas.values():
            quota.readers.shutdown(cancel_futures=True)
            quota.compilers.shutdown(cancel_futures=True)

    def check_health(self) -> None:
        if self._engine.fault or self._draining:
            raise StatusError(503, self._engine.fault or STOPPING)

    def check_room(self, tenant: bytes, num_requests: int, num_preparing: int = 0) -> None:
        """Raises if the tenant's queue cannot take that many more. A tenant with nothing open always has room."""
        if self._engine.fault:
            raise StatusError(503, self._engine.fault)
        max_waiting, num_open = self._model.limits.max_waiting, self._engine.open_requests[tenant] + num_preparing
        if num_open and num_open + num_requests > max_waiting + self._model.capacity.sequences:
            raise too_many_waiting(max_waiting)

    async def prepare(self, request: Request, protocol_type: type[Protocol[Any]]) -> Protocol[Any]:
        """Reads, checks and tokenises a request, and tries out its grammar."""
        tenant = request.state.tenant
        quota = self._quotas[tenant]
        self.check_health()
        self.check_room(tenant, 1, quota.num_preparing)
        quota.num_preparing += 1
        try:
            protocol = await self.with_body(request, partial(protocol_type, self._model, tenant=tenant))
            if try_grammar := protocol.try_grammar:
                await asyncio.wrap_future(quota.compilers.submit(try_grammar))
            return protocol
        finally:
            quota.num_preparing -= 1

    async def with_body(self, request: Request, work: Callable[[object], T]) -> T:
        """Reads the request's body, and then parses it and calls `work` with it on one of the tenant's threads."""
        quota = self._quotas[request.state.tenant]
        async with quota.bodies.read(request) as chunks:
            return await asyncio.wrap_future(quota.readers.submit(lambda: work(quota.bodies.parse(chunks))))
