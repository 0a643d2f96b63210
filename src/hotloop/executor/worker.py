"""What a rank does: it loads its share of the model, and then obeys orders until there are no more."""

import logging
import os
import select
import socket
import time
from contextlib import suppress
from functools import partial

from hotloop.core.errors import HotloopError, KernelError, reason
from hotloop.core.ipc import framed, read_frame
from hotloop.core.progress import Progress
from hotloop.device.select import open_device
from hotloop.distributed.symmetric_memory import SymmetricMemory
from hotloop.executor import messages
from hotloop.executor.heartbeat import Heartbeat
from hotloop.executor.kv_cache import open_connectors
from hotloop.executor.model_runner import ModelRunner
from hotloop.graph.lower import by_name
from hotloop.lang.tracer import ABORTED
from hotloop.loader.checkpoint import Checkpoint
from hotloop.offload.disk import KVConnector

_EAGER_SECONDS = 1e-3  # for which a rank looks for the next order before it sleeps: waking an idle core is slow


class Worker:
    def __init__(self, connection: socket.socket, heartbeat: Heartbeat) -> None:
        self._connection, self._file, self._heartbeat = connection, connection.makefile("rb", buffering=0), heartbeat
        self._poll, self._spins = select.poll(), False
        self._poll.register(connection, select.POLLIN)
        self._masks: list[bytes] = []
        self._connectors: list[KVConnector] = []
        logging.getLogger("hotloop").setLevel(logging.WARNING)  # the parent gives the notices

    def serve(self) -> None:
        with suppress(ConnectionError):
            while order := self._receive():
                try:
                    answer = self._handle(order)
                except (HotloopError, OSError, MemoryError) as error:
                    answer = messages.Failed(reason(error), isinstance(error, KernelError) and error.status == ABORTED)
                self._connection.sendall(framed(answer))

    def _receive(self) -> messages.Command | None:
        patience = time.monotonic() + _EAGER_SECONDS * self._spins
        while time.monotonic() < patience and not self._poll.poll(0):
            os.sched_yield()  # the parent may be waiting for this very core
        return messages.COMMANDS.decode(data) if (data := read_frame(self._file)) else None

    def _handle(self, order: messages.Command) -> messages.Reply:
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
                failed = self._connectors[group].move(transfers := order.listed())
                return messages.Moved([transfers.index(load) for load in failed], self._connectors[group].page_seconds)
            case messages.ListSaved(group):
                return messages.Saved(*self._connectors[group].contents())
            case messages.ListLost(group):
                return messages.Lost(self._connectors[group].lost())
            case messages.Erase(group, mark):
                self._connectors[group].erase(mark)
            case messages.CloseTier(group, tags):
                self._connectors[group].close(tags)
        return messages.Done()

    def _start(self, order: messages.Start) -> messages.Sized:
        options, self._descriptor = order.options, order.descriptor
        self._device = open_device(options.device, options.threads, options.target)
        self._checkpoint = Checkpoint(os.fsdecode(order.path), options, rank=options.rank(order.number))
        return messages.Sized(self._checkpoint.needs(self._device.properties, self._device.free_memory()))

    def _prepare(self, order: messages.Prepare) -> messages.Prepared:
        checkpoint, device = self._checkpoint, self._device
        self._program = checkpoint.lower(order.capacity, device.properties, by_name(device.tuning.tilings))
        offsets, size = self._program.symmetric_layout()
        self._windows = SymmetricMemory(device, checkpoint.rank.number, size, self._descriptor)
        with os.fdopen(order.spare, "rb") as spare:
            self._weights, self._origin = checkpoint.load_share(device, spare)
        return messages.Prepared(self._windows.handle, [*offsets.values(), size], self._origin)

    def _connect(self, order: messages.Connect) -> messages.Connected:
        self._windows.connect(order.handles, order.spin)
        self._runner, self._spins = ModelRunner(self._program, self._device, self._weights, self._windows), order.spin
        self._heartbeat.on_abort, self._heartbeat.progress = self._abort, Progress(self._device.progress)
        opened = list(open_connectors(self._runner, self._origin, self._checkpoint.options, order.fast_bytes))
        self._connectors = [connector for connector, _ in opened]
        return messages.Connected([slots for _, slots in opened])

    def _abort(self) -> None:
        self._runner.abort()
        self._windows.abort()

    def _step(self, order: messages.Step) -> messages.Drawn:
        runner, draws = self._runner, self._program.rank.number == 0
        batch = order.batch(runner.capacity, self._program.rank)
        batch.masks = [partial(self._mask, index) for index in range(order.masks * draws)]
        with self._windows.together():
            for connector in self._connectors:
                connector.before_step(batch)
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
