"""The front door: it answers for all replicas where a route concerns them all, and relays the rest."""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from hotloop.cluster.application import RAY_ERRORS, handle_of, state_of
from hotloop.cluster.balancer import balancer_of
from hotloop.cluster.metrics import FrontMetrics
from hotloop.cluster.pacing import pause_for
from hotloop.cluster.prefix_hash import prefix_hashes
from hotloop.cluster.proxy import Proxy
from hotloop.cluster.wire import ProxiedRequest, Setup
from hotloop.core.errors import HotloopError, InputError
from hotloop.core.logging import notice, warn
from hotloop.server.app import app_of
from hotloop.server.body import Bodies
from hotloop.server.handler import json_response
from hotloop.server.protocols.errors import STOPPING, StatusError, too_many_waiting
from hotloop.server.protocols.routes import BODY_TYPES, PROTOCOLS

T = TypeVar("T")

VACANCY_SECONDS = 120  # that requests wait while no replica runs
_NO_REPLICA = "no replica is running; try again"
_METRICS_SECONDS, _RESET_SECONDS = 5, 120  # for a replica to answer; a reset waits for the end of a step
_INLINE_BYTES = 1 << 16  # a smaller body is marked sooner than a thread would wake
_STATUS_SECONDS = 5


class Router:
    def __init__(self, application: str, setup: Setup, in_turn: bool, check_ray: Callable[[], None]) -> None:
        self.name, self.limits, self.draining = setup.names[0], setup.limits, False
        self.fault: str | None = None
        self.balancer = balancer_of(application)
        self.balancer.in_turn = in_turn or not setup.options.enable_prefix_caching
        self.metrics = FrontMetrics(self.balancer)
        self._application, self._check_ray = application, check_ray
        # Each tenant has its own of these, so that none can crowd out another.
        self._bodies: dict[bytes, Bodies] = defaultdict(lambda: Bodies(setup.limits))
        self._readers: dict[bytes, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(4, "hotloop-read"))
        self._open: Counter[bytes] = Counter()
        self._resets: Counter[bytes] = Counter()  # A reset makes the tenant's earlier marks match nothing.
        self._relays: set[Proxy] = set()
        self._last_served = time.monotonic()  # when a replica was last seen

    def drain(self) -> None:
        self.draining = True

    def make_app(self) -> Starlette:
        reset = Route("/reset_prefix_cache", self._reset_all_caches, methods=["POST"])
        app = app_of([Route("/health", self._health), Route("/metrics", self._all_metrics), reset])
        app.router.default = self._relay
        return app

    async def connect(self, on_death: Callable[[], None]) -> None:
        self._handle = handle_of(self._application)
        self.streaming = self._handle.options(stream=True)
        while not self.balancer.replicas:
            self._check_ray()
            await asyncio.sleep(0.01)
        said = await self._ask_all("notices", _METRICS_SECONDS)
        for line in dict.fromkeys(line for lines in said.values() for line in lines or ()):
            notice(line)
        self._watching = asyncio.create_task(self._watch(on_death))

    def disconnect(self) -> None:
        self._watching.cancel()
        for readers in self._readers.values():
            readers.shutdown(cancel_futures=True)

    def fail_all(self, cause: str) -> None:
        for relay in self._relays:
            relay.fail(StatusError(503, cause))

    def give_up(self, replica: str, cause: str) -> None:
        if replica in self.balancer.replicas:
            warn(f"replica {replica} is lost, and Ray will replace it: {cause}")
            self.balancer.mark_unhealthy(replica)

    async def _watch(self, on_death: Callable[[], None]) -> None:
        statuses = asyncio.create_task(self._follow_status())
        known = set(self.balancer.replicas)
        try:
            while not statuses.done():
                self._check_ray()
                if (now := set(self.balancer.replicas)) != known:
                    changes = [*(f"{n} came" for n in now - known), *(f"{n} went" for n in known - now)]
                    notice(f"replicas: {len(now)} ({', '.join(changes)})")
                    known = now
                if known:
                    self._last_served = time.monotonic()
                elif self._is_deserted():
                    self.fail_all(_NO_REPLICA)
                await asyncio.wait([statuses], timeout=1)
            statuses.result()
        except HotloopError as error:
            self.fault = str(error)
            self.fail_all(self.fault)
            on_death()
        finally:
            statuses.cancel()

    async def _follow_status(self) -> None:
        """Ray keeps trying to start a replica that fails, and would tell nobody."""
        told = None
        while True:
            await asyncio.sleep(_STATUS_SECONDS)
            with suppress(*RAY_ERRORS):  # Serve's controller may be restarting
                if not (state := await _in_background(state_of, self._application)):
                    raise HotloopError(f"the application {self._application} was removed from Ray Serve")
                if state.failure and state.failure != told:
                    warn(f"a new replica failed, and Ray will try again: {(told := state.failure)}")

    def _is_deserted(self) -> bool:
        return not self.balancer.replicas and time.monotonic() - self._last_served > VACANCY_SECONDS

    def _check_open(self) -> None:
        if self.fault or self.draining:
            raise StatusError(503, self.fault or STOPPING)

    async def _health(self, request: Request) -> Response:
        self._check_open()
        if not self.balancer.replicas:
            raise StatusError(503, _NO_REPLICA)
        return Response()

    async def _all_metrics(self, request: Request) -> Response:
        pages = await self._ask_all("metrics", _METRICS_SECONDS)
        return Response(self.metrics.merged_with(filter(None, pages.values())), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _reset_all_caches(self, request: Request) -> Response:
        await self._health(request)
        done = await self._ask_all("reset_cache", _RESET_SECONDS, request.state.tenant)
        if success := all(done.values()):
            self._resets[request.state.tenant] += 1
        return json_response({"success": success})

    async def _ask_all(self, method: str, seconds: float, *arguments: object) -> dict[str, Any]:
        """None for a replica that does not answer. With Ray's broadcast, that one would hold up all the others."""

        async def ask(replica: str) -> Any:
            with self.balancer.ticket(wanted=replica) as ticket, suppress(TimeoutError, *RAY_ERRORS):
                call = getattr(self._handle, method).remote(*arguments, ticket=ticket.number)
                try:
                    async with asyncio.timeout(seconds):
                        name, answer = await call
                except BaseException:
                    call.cancel()
                    raise
                return answer if name == replica else None
            return None

        replicas = list(self.balancer.replicas)
        return dict(zip(replicas, await asyncio.gather(*map(ask, replicas)), strict=True))

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, body, marks = scope["method"], scope["path"], b"", list[int]()
        tenant = scope["state"]["tenant"]
        if method == "POST" and path in BODY_TYPES:
            scope["state"]["route"] = path
            if path in PROTOCOLS:
                self._check_open()
            async with self._bodies[tenant].read(Request(scope, receive)) as pieces:
                body = b"".join(pieces)
                pieces.clear()
                if path in PROTOCOLS:
                    marks = await self._marks(path, body, tenant)
        if self.fault or self._is_deserted():
            raise StatusError(503, self.fault or _NO_REPLICA)
        if not self.balancer.replicas and self._open[tenant] > self.limits.max_waiting:
            raise too_many_waiting(self.limits.max_waiting)
        question = ProxiedRequest(method, path, body, tenant, pause_for(len(self._relays)))
        self._relays.add(relay := Proxy(self, question, marks))
        self._open[tenant] += 1
        try:
            await relay(scope, receive, send)
        finally:
            self._relays.remove(relay)
            self._open[tenant] -= 1

    async def _marks(self, path: str, body: bytes, tenant: bytes) -> list[int]:
        bodies, readers, namespace = self._bodies[tenant], self._readers[tenant], tenant + b"%d" % self._resets[tenant]

        def mark() -> list[int]:
            with suppress(InputError):
                return prefix_hashes(PROTOCOLS[path], bodies.parse([body]), namespace)
            return []

        return mark() if len(body) <= _INLINE_BYTES else await asyncio.wrap_future(readers.submit(mark))


async def _in_background(function: Callable[[str], T], argument: str) -> T:
    """On a thread that nothing waits for at exit: a call to a Ray that has died may never return."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(argument))
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
