"""An engine in a process of its own, as an event loop sees it."""

import asyncio
import os
import socket
import subprocess
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Protocol, cast

from hotloop.config import EngineOptions
from hotloop.core import ipc
from hotloop.core.errors import HotloopError
from hotloop.core.processes import how_it_ended, spawn
from hotloop.engine import messages
from hotloop.engine.request import Request

SAVE_SECONDS = 60  # for the prefix cache to reach the disk at a stop


class Listener(Protocol):
    def update(self, position: int, update: messages.Update) -> None:
        """About the request at that position among those that were submitted together."""

    def fail(self, cause: str) -> None: ...


class EngineCoreClient:
    def __init__(self, model: str, options: EngineOptions, stall_seconds: float) -> None:
        """Returns at once, while the model loads. Once loaded, it is killed if it makes no progress for that long."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            number = theirs.fileno()
            self._process = spawn("hotloop.engine.core_proc", str(number), pass_fds=[number], stdin=subprocess.DEVNULL)
        self._socket.sendall(ipc.framed(messages.Start(os.fsencode(model), options)))
        self._numbers = count()
        self._listeners: dict[int, tuple[Listener, int]] = {}
        self._resets: deque[asyncio.Future[bool]] = deque()
        self.fault: str | None = None
        self.open_requests: Counter[bytes] = Counter()  # by tenant
        self._stall_seconds, self._silent_seconds = stall_seconds, 0.0

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_ready(self) -> messages.Ready:
        with self._socket.makefile("rb", buffering=0) as file:
            ready = self._read(file)
            assert isinstance(ready, messages.Ready)
            report = self._read(file)
            assert isinstance(report, messages.Report)
        self.load = report.load
        return ready

    def _read(self, file: Any) -> messages.Reply:
        news = (
            messages.REPLIES.decode(data) if (data := ipc.read_frame(file)) else messages.Failed(self._cause_of_death())
        )
        if isinstance(news, messages.Failed):
            raise HotloopError(news.cause)
        return news

    async def connect(self, on_death: Callable[[], None]) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket.dup(), limit=1 << 20)
        self._listening = asyncio.create_task(self._listen(reader, on_death))
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while not self.fault:
            await asyncio.sleep(messages.HEARTBEAT_SECONDS)
            self._count_silence()
        self._writer.transport.abort()  # which ends `_listen`, even if the process cannot be killed

    def _count_silence(self) -> None:
        """Silence is counted in turns, or a pause of the whole machine would look like the engine's."""
        self._silent_seconds += messages.HEARTBEAT_SECONDS
        if self._silent_seconds > self._stall_seconds + messages.HEARTBEAT_SECONDS:
            self.fault = self.fault or f"the engine made no progress for {self._stall_seconds:g} s, and was killed"
            self._process.kill()

    async def _listen(self, reader: asyncio.StreamReader, on_death: Callable[[], None]) -> None:
        try:
            while True:
                (size,) = ipc.LENGTH.unpack(await reader.readexactly(ipc.LENGTH.size))
                self._take(messages.REPLIES.decode(await reader.readexactly(size)))
        except (EOFError, ConnectionError):
            self.fault = self.fault or self._cause_of_death()
        except Exception as error:  # with nobody listening, every client would wait for ever
            self.fault = f"the engine's report could not be read: {error!r}"
        self.fail_all(self.fault)
        on_death()

    def _take(self, news: messages.Reply) -> None:
        self._silent_seconds = 0.0
        match news:
            case messages.Report(updates, load):
                self.load = load
                for update in updates:
                    if update.number in self._listeners:
                        listener, position = self._listeners[update.number]
                        listener.update(position, update)
            case messages.WasReset(done):
                self._answer_reset(done)
            case messages.Failed(cause):
                self.fault = f"the engine stopped: {cause}"

    def _answer_reset(self, done: bool) -> None:
        if not (waiter := self._resets.popleft()).done():
            waiter.set_result(done)

    def _cause_of_death(self) -> str:
        return f"the engine's process {how_it_ended(self._process)}"

    def fail_all(self, cause: str) -> None:
        for listener in {listener for listener, _ in self._listeners.values()}:
            listener.fail(cause)
        while self.fault and self._resets:
            self._answer_reset(False)

    @contextmanager
    def submitted(self, requests: Sequence[Request], listener: Listener) -> Iterator[None]:
        """Requests that are unfinished when the block ends are dropped."""
        numbers = [next(self._numbers) for _ in requests]
        self._send(
            *(messages.Add(number, cast(Any, request)) for number, request in zip(numbers, requests, strict=True))
        )
        self._listeners |= {number: (listener, position) for position, number in enumerate(numbers)}
        self.open_requests[requests[0].tenant] += len(requests)
        try:
            yield
        finally:
            self.open_requests[requests[0].tenant] -= len(requests)
            for number in numbers:
                del self._listeners[number]
            if any(request.unfinished for request in requests):
                self._send(messages.Abort(numbers))

    async def reset_cache(self, tenant: bytes) -> bool:
        """Forgets the tenant's blocks. A server without keys has only one tenant, and forgets every block."""
        self._resets.append(waiter := asyncio.get_running_loop().create_future())
        self._send(messages.Reset(tenant or None))
        return bool(await waiter)

    def _send(self, *orders: messages.Command) -> None:
        if not self.fault:
            self._writer.write(b"".join(map(ipc.framed, orders)))

    def disconnect(self) -> None:
        self._listening.cancel()
        self._watching.cancel()
        self._writer.transport.abort()

    def close(self) -> None:
        """Returns once the process has saved its cache and ended. Raises if it stalls instead."""
        had_failed, deadline = bool(self.fault), time.monotonic() + SAVE_SECONDS
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(messages.HEARTBEAT_SECONDS)
            while self._process.poll() is None and time.monotonic() < deadline:
                try:
                    if not self._socket.recv(1 << 20):
                        break
                    self._silent_seconds = 0.0
                except TimeoutError:
                    self._count_silence()
        self._process.kill()
        self._process.wait()
        if self.fault and not had_failed:
            raise HotloopError(self.fault)
