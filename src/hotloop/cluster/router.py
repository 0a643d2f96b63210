"""The router answers the routes that concern all replicas, and proxies each other request to one of them."""

import asyncio
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from hotloop.cluster.autoscaler import Autoscaler
from hotloop.cluster.client import HEALTH_SECONDS, ReplicaClient
from hotloop.cluster.metrics import RouterMetrics
from hotloop.cluster.pool import ReplicaPool
from hotloop.cluster.prefix_hash import prefix_hashes
from hotloop.cluster.proxy import ProxiedRequest, Proxy
from hotloop.config import RequestLimits
from hotloop.core.errors import HotloopError, InputError
from hotloop.server.app import HEALTHY, STORED_RESPONSES, app_of, refuse_replay
from hotloop.server.auth import HEALTH_PATHS
from hotloop.server.body import Bodies
from hotloop.server.handler import json_response
from hotloop.server.protocols.errors import STOPPING, StatusError, too_many_waiting
from hotloop.server.protocols.routes import BODY_TYPES, PROTOCOLS

VACANCY_SECONDS = 120  # that requests wait while no replica runs
_NO_REPLICA = "no replica is running; try again"
_METRICS_SECONDS, _RESET_SECONDS = 5, 120  # for a replica to answer; a reset waits for the end of a step
_STORED_ID = re.compile(r"\w{1,64}", re.ASCII)
_INLINE_BYTES = 1 << 16  # A smaller body is hashed sooner than a thread would wake.


class Router:
    """Stands behind the web server in place of an engine."""

    def __init__(self, limits: RequestLimits, pool: ReplicaPool, autoscaler: Autoscaler, shares_metrics: bool) -> None:
        self._limits, self._pool, self._autoscaler = limits, pool, autoscaler
        self._draining = False
        self.fault: str | None = None
        self.metrics = RouterMetrics(lambda: len(pool.ready), shares_metrics)
        # Each tenant has its own of these, so that none can crowd out another.
        self._bodies: dict[bytes, Bodies] = defaultdict(lambda: Bodies(limits))
        self._readers: dict[bytes, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(4, "hotloop-read"))
        self._open: Counter[bytes] = Counter()
        self._resets: Counter[bytes] = Counter()  # A reset makes the tenant's earlier hashes match nothing.
        self._proxies: set[Proxy] = set()
        self._has_given_up = False  # whether no replica has run for so long that requests no longer wait

    def drain(self) -> None:
        self._draining = True

    def make_app(self) -> Starlette:
        reset = Route("/reset_prefix_cache", self._reset_all_caches, methods=["POST"])
        health = [Route(path, self._health) for path in HEALTH_PATHS]
        app = app_of([*health, Route("/metrics", self._all_metrics), reset])
        app.router.default = self._proxy
        return app

    async def connect(self, on_death: Callable[[], None]) -> None:
        self._watching = asyncio.create_task(self._watch(on_death))

    def disconnect(self) -> None:
        self._watching.cancel()
        for readers in self._readers.values():
            readers.shutdown(cancel_futures=True)

    def fail_all(self, cause: str) -> None:
        for proxy in self._proxies:
            proxy.fail(StatusError(503, cause))

    async def _watch(self, on_death: Callable[[], None]) -> None:
        """Once a second, sets the number of replicas, and fails the requests that have no hope of one."""
        started = last_served = time.monotonic()
        try:
            while True:
                now = time.monotonic()
                self._pool.resize(self._autoscaler.update(len(self._proxies), now - started))
                if self._pool.ready:
                    last_served = now
                self._has_given_up = now - last_served > VACANCY_SECONDS
                if self._has_given_up:
                    self.fail_all(_NO_REPLICA)
                await asyncio.sleep(1)
        except HotloopError as error:
            self.fault = str(error)
            self.fail_all(self.fault)
            on_death()

    def _check_open(self) -> None:
        if self.fault or self._draining:
            raise StatusError(503, self.fault or STOPPING)

    async def _health(self, request: Request) -> Response:
        self._check_open()
        if not self._pool.ready:
            raise StatusError(503, _NO_REPLICA)
        return json_response(HEALTHY)

    async def _all_metrics(self, request: Request) -> Response:
        pages = await self._ask_all("GET", "/metrics", _METRICS_SECONDS, request.state.tenant)
        merged = self.metrics.merged_with({name: page for name, page in pages.items() if page})
        return Response(merged, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _reset_all_caches(self, request: Request) -> Response:
        await self._health(request)
        bodies = await self._ask_all("POST", "/reset_prefix_cache", _RESET_SECONDS, request.state.tenant)
        if success := all(body and msgspec.json.decode(body)["success"] for body in bodies.values()):
            self._resets[request.state.tenant] += 1
        return json_response({"success": success})

    async def _ask_all(self, method: str, path: str, seconds: float, tenant: bytes) -> dict[str, bytes | None]:
        """Returns each replica's response, or None for one that gives none in time."""
        replicas = self._pool.ready
        bodies = await asyncio.gather(*(client.fetch(method, path, seconds, tenant) for client in replicas.values()))
        return dict(zip(replicas, bodies, strict=True))

    async def _proxy(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, tenant = scope["method"], scope["path"], scope["state"]["tenant"]
        body = b""
        hashes: list[int] | str = []
        if path.startswith(STORED_RESPONSES):
            refuse_replay(Request(scope))  # A replica never sees the query.
            hashes = path.removeprefix(STORED_RESPONSES)
        if method == "POST" and path in BODY_TYPES:
            scope["state"]["route"] = path
            if path in PROTOCOLS:
                self._check_open()
            async with self._bodies[tenant].read(Request(scope, receive)) as chunks:
                body = b"".join(chunks)
                chunks.clear()
                if path in PROTOCOLS:
                    hashes = await self._hash_prefixes(path, body, tenant)
        holder = None
        if isinstance(hashes, str):
            holder, hashes = await self._holder_of(hashes, tenant), []
        if self.fault or self._has_given_up:
            raise StatusError(503, self.fault or _NO_REPLICA)
        if self._open[tenant] > self._limits.max_waiting and not self._pool.ready:
            raise too_many_waiting(self._limits.max_waiting)
        request = ProxiedRequest(method, path, tenant, body, hashes, holder)
        self._proxies.add(proxy := Proxy(request, self._pool, self.metrics.retries, self._limits.max_unread_mb))
        self._open[tenant] += 1
        try:
            await proxy(scope, receive, send)
        finally:
            self._proxies.remove(proxy)
            self._open[tenant] -= 1

    async def _holder_of(self, id: str, tenant: bytes) -> str | None:
        """Asks every replica for a stored response or item, and returns the first that has it."""

        async def ask(client: ReplicaClient) -> str | None:
            found = await client.fetch("HEAD", STORED_RESPONSES + id, HEALTH_SECONDS, tenant)
            return None if found is None else client.name

        if not _STORED_ID.fullmatch(id):
            return None
        tasks = [asyncio.create_task(ask(client)) for client in self._pool.ready.values()]
        try:
            for answer in asyncio.as_completed(tasks):
                if name := await answer:
                    return name
            return None
        finally:
            for task in tasks:
                task.cancel()

    async def _hash_prefixes(self, path: str, body: bytes, tenant: bytes) -> list[int] | str:
        bodies, readers, namespace = self._bodies[tenant], self._readers[tenant], tenant + b"%d" % self._resets[tenant]

        def compute() -> list[int] | str:
            with suppress(InputError):
                return prefix_hashes(PROTOCOLS[path], bodies.parse([body]), namespace)
            return []

        return compute() if len(body) <= _INLINE_BYTES else await asyncio.wrap_future(readers.submit(compute))
