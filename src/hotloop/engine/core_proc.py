"""The engine's own process. It steps for as long as there is work, and ends when the server's socket does."""

import os
import socket
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import BinaryIO

from hotloop.core import ipc
from hotloop.core.errors import HotloopError
from hotloop.core.logging import printable
from hotloop.core.processes import leave_signals_to_parent
from hotloop.core.progress import Progress
from hotloop.engine import messages
from hotloop.engine.core import Engine
from hotloop.engine.request import Request
from hotloop.kv.block_pool import Tier

# Each report wakes the server and its clients, perhaps on the engine's own cores. Quick steps therefore share one,
# unless an answer begins or ends.
REPORT_SECONDS, PER_STREAM = (0.025, 0.1), 0.002  # the least and the most between reports, and what each stream adds


@dataclass(slots=True)
class _Open:
    number: int
    arrived: float
    queued: float | None = None
    sent: int = 0


class EngineCoreProc:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._orders: SimpleQueue[messages.Command | HotloopError | None] = SimpleQueue()
        self._engine: Engine | None = None
        self._open: dict[Request, _Open] = {}
        self._numbered: dict[int, Request] = {}
        self._changed: dict[Request, None] = {}
        self._reported, self._idle, self._sending = 0.0, False, threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._listen, args=[self._connection.makefile("rb")], daemon=True).start()
        start = self._orders.get()
        assert isinstance(start, messages.Start)
        try:
            with closing(Engine(os.fsdecode(start.model), start.options)) as engine:
                self._engine = engine
                if engine.model.workers:  # so that a rank is missed even while no request is open
                    engine.model.workers.on_fault = self._orders.put
                self._send(_ready(engine))
                self._serve(engine)
        except (HotloopError, OSError, MemoryError) as error:
            with suppress(OSError):
                self._send(messages.Failed(printable(str(error)) or "out of memory"))

    def _listen(self, file: BinaryIO) -> None:
        try:
            while data := ipc.read_frame(file):
                self._orders.put(messages.COMMANDS.decode(data))
        except Exception:  # a lost order would leave its client waiting for ever
            traceback.print_exc()
        if not self._engine:
            os._exit(1)
        self._orders.put(None)
        self._engine.model.abort()

    def _send(self, news: messages.Reply) -> None:
        with self._sending:
            self._connection.sendall(ipc.framed(news))

    def _beat(self, engine: Engine) -> None:
        progress = Progress(engine.progress)
        with suppress(OSError):
            while True:
                time.sleep(messages.HEARTBEAT_SECONDS)
                if progress.was_made() or self._idle:
                    self._send(messages.Heartbeat())

    def _serve(self, engine: Engine) -> None:
        self._report(engine)
        threading.Thread(target=self._beat, args=[engine], daemon=True).start()
        while True:
            if not self._open or not self._orders.empty():
                self._idle = True
                orders = [self._orders.get() for _ in range(max(1, self._orders.qsize()))]
                self._idle = False
                for order in orders:
                    if order is None:
                        return
                    if isinstance(order, HotloopError):
                        raise order
                    self._handle(engine, order)
                self._report(engine)  # the next step may be a long one
            if self._open and (self._step(engine) or self._is_due()):
                self._report(engine)

    def _is_due(self) -> bool:
        least, most = REPORT_SECONDS
        return time.monotonic() - self._reported > min(max(least, PER_STREAM * len(self._changed)), most)

    def _handle(self, engine: Engine, order: messages.Command) -> None:
        match order:
            case messages.Add(number, request):
                self._open[request], self._numbered[number] = _Open(number, time.monotonic()), request
                engine.scheduler.add(request)
            case messages.Abort(numbers):
                requests = [self._numbered[number] for number in numbers if number in self._numbered]
                engine.scheduler.abort(requests)
                for aborted in requests:
                    self._forget(aborted)
            case messages.Reset(tenant):
                self._send(messages.WasReset(engine.reset_cache(tenant)))

    def _forget(self, request: Request) -> None:
        del self._numbered[self._open.pop(request).number]
        self._changed.pop(request, None)

    def _step(self, engine: Engine) -> bool:
        """Returns whether there is news that should not wait."""
        start, urgent = time.monotonic(), False
        engine.scheduler.step()
        for sequence in engine.scheduler.stepped:
            request = sequence.request
            state = self._open[request]
            if state.queued is None:
                state.queued = start - state.arrived
            if len(request.pieces) > state.sent:
                self._changed[request] = None
                urgent = urgent or sequence.finished or not state.sent
        return urgent

    def _report(self, engine: Engine) -> None:
        updates = []
        for request in list(self._changed):
            state, beginning = self._open[request], None
            if not state.sent:
                beginning = messages.Beginning(request.cached_tokens or 0, request.prompt_logprobs, state.queued or 0.0)
            updates.append(messages.Update(state.number, request.pieces[state.sent :], beginning))
            state.sent = len(request.pieces)
            if not request.unfinished:
                self._forget(request)
        self._changed.clear()
        self._send(messages.Report(updates, _load(engine)))
        self._reported = time.monotonic()


def _ready(engine: Engine) -> messages.Ready:
    fault = None
    try:
        _ = engine.grammars  # now, rather than while requests are running
    except HotloopError as error:
        fault = printable(str(error))
    checkpoint = engine.model.checkpoint
    return messages.Ready(
        os.fsencode(checkpoint.folder.path),
        engine.model.capacity,
        engine.model.config.model.generation_config,
        engine.model.fingerprint,
        fault,
    )


def _load(engine: Engine) -> messages.SchedulerStats:
    scheduler = engine.scheduler
    manager, hits = scheduler.cache.manager, scheduler.cache.manager.hits
    return messages.SchedulerStats(
        scheduler.queues.num_running,
        scheduler.queues.num_waiting,
        (manager.usage(Tier.FAST), manager.usage(Tier.SLOW)),
        manager.fullness(),
        (hits.asked, hits.fast, hits.slow),
        scheduler.swaps + scheduler.recomputations,
        (guessed.drafts, guessed.drafted, guessed.accepted) if (guessed := scheduler.speculation) else (0, 0, 0),
        scheduler.prompt_tokens_computed,
    )


if __name__ == "__main__":
    leave_signals_to_parent()
    EngineCoreProc(socket.socket(fileno=int(sys.argv[1]))).run()
    os._exit(0)  # without waiting for a grammar that is still compiling
