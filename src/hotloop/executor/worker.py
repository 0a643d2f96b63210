"""What a rank does: it loads its share of the model, and then obeys orders until there are no more."""

import logging
import os
import select
import socket
import time
from contextlib import suppress
from functools import partial

from hotloop.core.errors import HotloopError, KernelError, reason
from hotloop.core.progress import Progress
from hotloop.device.select import open_device
from hotloop.distributed.symmetric_memory import Windows
from hotloop.engine.messages import framed, read_frame
from hotloop.executor import messages
from hotloop.executor.heartbeat import Lifeline
from hotloop.executor.kv_cache import open_movers
from hotloop.executor.model_runner import Runner
from hotloop.graph.lower import by_name
from hotloop.lang.tracer import ABORTED
from hotloop.loader.checkpoint import Checkpoint
from hotloop.offload.disk import Moves

_EAGER_SECONDS = 1e-3  # for which a rank looks for the next order before it sleeps: waking an idle core is slow


class Member:
    def __init__(self, connection: socket.socket, lifeline: Lifeline) -> None:
        self._connection, self._file, self._lifeline = connection, connection.makefile("rb", buffering=0), lifeline
        self._poll, self._spins = select.poll(), False
        self._poll.register(connection, select.POLLIN)
        self._masks: list[bytes] = []
        self._movers: list[Moves] = []
        logging.getLogger("hotloop").setLevel(logging.WARNING)  # the parent gives the notices

    def serve(self) -> None:
        with suppress(ConnectionError):
            while order := self._receive():
                try:
                    answer = self._obey(order)
                except (HotloopError, OSError, MemoryError) as error:
                    answer = messages.Failed(reason(error), isinstance(error, KernelError) and error.status == ABORTED)
                self._connection.sendall(framed(answer))

    def _receive(self) -> messages.Order | None:
        patience = time.monotonic() + _EAGER_SECONDS * self._spins
        while time.monotonic() < patience and not self._poll.poll(0):
            os.sched_yield()  # the parent may be waiting for this very core
        return messages.ORDERS.decode(data) if (data := read_frame(self._file)) else None

    def _obey(self, order: messages.Order) -> messages.Answer:
        match order:
            case messages.Step():
                return self._step(order)
            case messages.Start():
                return self._start(order)
            case messages.Prepare():
                return self._prepare(order)
            case messages.Connect():
                return self._connect(order)
            case messages.Move(group):
                failed = self._movers[group].move(transfers := order.listed())
                return messages.Moved([transfers.index(load) for load in failed], self._movers[group].page_seconds)
            case messages.ListSaved(group):
                return messages.Saved(*self._movers[group].contents())
            case messages.ListLost(group):
                return messages.Lost(self._movers[group].lost())
            case messages.Erase(group, mark):
                self._movers[group].erase(mark)
            case messages.CloseTier(group, tags):
                self._movers[group].close(tags)
        return messages.Done()

    def _start(self, order: messages.Start) -> messages.Sized:
        options, self._descriptor = order.options, order.descriptor
        self._device = open_device(options.device, options.threads, options.target)
        self._checkpoint = Checkpoint(os.fsdecode(order.path), options, rank=options.rank(order.number))
        return messages.Sized(self._checkpoint.needs(self._device.properties, self._device.free_memory()))

    def _prepare(self, order: messages.Prepare) -> messages.Prepared:
        checkpoint, device = self._checkpoint, self._device
        self._program = checkpoint.lower(order.capacity, device.properties, by_name(device.tuning.tilings))
        offsets, size = self._program.window_layout()
        self._windows = Windows(device, checkpoint.rank.number, size, self._descriptor)
        with os.fdopen(order.spare, "rb") as spare:
            self._weights, self._origin = checkpoint.load_share(device, spare)
        return messages.Prepared(self._windows.handle, [*offsets.values(), size], self._origin)

    def _connect(self, order: messages.Connect) -> messages.Connected:
        self._windows.connect(order.handles, order.spin)
        self._runner, self._spins = Runner(self._program, self._device, self._weights, self._windows), order.spin
        self._lifeline.on_abort, self._lifeline.progress = self._abort, Progress(self._device.progress)
        opened = list(open_movers(self._runner, self._origin, self._checkpoint.options, order.fast_bytes))
        self._movers = [mover for mover, _ in opened]
        return messages.Connected([slots for _, slots in opened])

    def _abort(self) -> None:
        self._runner.abort()
        self._windows.abort()

    def _step(self, order: messages.Step) -> messages.Drawn:
        runner, draws = self._runner, self._program.rank.number == 0
        batch = order.batch(runner.capacity, self._program.rank)
        batch.masks = [partial(self._mask, index) for index in range(order.masks * draws)]
        with self._windows.together():
            for mover in self._movers:
                mover.make_way(batch)
            runner.compute(batch)
        return messages.Drawn(bytes(runner.results(batch)) if draws else b"")

    def _mask(self, index: int, deadline: float) -> bytes:
        """They are collected in order, so the first fetches them all."""
        if index == 0:
            self._connection.sendall(framed(messages.MasksWanted(deadline - time.monotonic())))
            if not isinstance(masks := self._receive(), messages.Masks):
                raise ConnectionError
            self._masks = masks.bits
        return self._masks[index]
