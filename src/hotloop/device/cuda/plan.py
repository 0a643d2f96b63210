"""A plan on a GPU: queued in stretches between the flags that hold it, each replayed from a graph if it is small."""

import struct
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from hotloop.core.errors import KernelError
from hotloop.device.cuda.context import Pinned, Stream
from hotloop.device.cuda.counts import Bucket, PlanCounts
from hotloop.device.cuda.driver import DriverError
from hotloop.device.cuda.graphs import Graphs, capture, discard
from hotloop.device.cuda.launches import Launcher
from hotloop.device.plan import Call, Plan, Timing, check_loops, failure
from hotloop.lang.tracer import ABORTED, TOO_MANY_ROWS

if TYPE_CHECKING:
    from hotloop.device.cuda.device import CudaDevice

GRAPH_ROWS = 256  # beyond this, the GPU takes longer over a call than Python does to launch it
STRETCH_CALLS = 2048  # queued work cannot be stopped, so a longer plan waits for the GPU this often
_STATUS = struct.Struct("<ii")

_Chosen: TypeAlias = list[tuple[int, Bucket | None]]  # the numbers of the calls to launch, with their counts
_Events: TypeAlias = dict[int, tuple[Any, Any]]  # by the call's number, those before and after it


class CudaPlan(Plan):
    def __init__(self, device: "CudaDevice", calls: Sequence[Call]) -> None:
        self._device, self._context = device, device.context
        check_loops(calls)
        binaries = [device.kernels.get(call.kernel, device.properties.target) for call in calls]
        self._launchers = [Launcher(call, binary, device.card) for call, binary in zip(calls, binaries, strict=True)]
        self._buffers = list({buffer.allocation: buffer for call in calls for buffer in call.buffers()}.values())
        self._check_buffers()
        with device._memory_lock:
            self._counts = PlanCounts(device.shadow, calls, binaries)
            self._loops = {
                n: (device.shadow.watch(c.repeat.times), c.repeat.calls) for n, c in enumerate(calls) if c.repeat
            }
        self._flags = {number: call.after for number, call in enumerate(calls) if call.after}
        self._graphs = Graphs(self._context)
        self._aborted = self._unfinished = False

        size = max((launcher.workspace_bytes for launcher in self._launchers), default=0)
        self._workspace = device.allocate(size, "the kernels' workspace")
        self._buffers.append(self._workspace)
        # Kernels write failures straight into host memory, so success costs no copy. With a place for each call, the
        # first failure is not overwritten by those that it causes.
        self._no_failures = bytes(_STATUS.size * max(1, len(calls)))
        self._statuses = Pinned(self._context, len(self._no_failures), mapped=True)
        self._statuses.view[:] = self._no_failures
        statuses = self._statuses.device_address()
        for number, launcher in enumerate(self._launchers):
            launcher.place(number, self._workspace.address, statuses + _STATUS.size * number)

    def _check_buffers(self) -> None:
        frees = self._device._frees
        for buffer in self._buffers:
            self._device._check(buffer)
        self._checked_at = frees

    def run(self, events: _Events | None = None) -> None:
        device = self._device
        with device._run_lock:
            try:
                self._aborted, device._running = False, self
                if self._checked_at != device._frees:
                    self._check_buffers()
                with self._context:
                    self._run(events)
            except DriverError as error:
                hint = "" if device.debug else "; if a kernel is at fault, HOTLOOP_CUDA_DEBUG=1 names it"
                raise KernelError(f"{error}{hint}") from error
            finally:
                device._running = None
                if device._closing:
                    device.close()

    def _run(self, events: _Events | None) -> None:
        if self._unfinished:  # the last run's kernels may have failed, or be about to
            self._device.stream.synchronize()
            self._statuses.view[:] = self._no_failures
        self._unfinished, start, first, end = True, time.perf_counter(), 0, len(self._launchers)
        while first < end:
            if (flag := self._flags.get(first)) and not flag.word[0]:
                flag.wait(self._is_aborted)
            self._stop_if_aborted()
            limit = min(end, first + STRETCH_CALLS)
            stop = next((n for n, flag in self._flags.items() if first < n < limit and not flag.word[0]), limit)
            self._queue(first, stop, events)
            if stop == limit:
                self._finish()
            first = stop
        self.seconds_running += time.perf_counter() - start
        self._unfinished = False

    def _is_aborted(self) -> bool:
        return self._aborted or self._device._closing

    def _stop_if_aborted(self) -> None:
        if self._is_aborted():
            raise failure("", 0, ABORTED)

    def _finish(self) -> None:
        self._device.stream.synchronize()
        if (statuses := self._statuses.view.tobytes()) != self._no_failures:
            number, status = next((n, s) for n, (s, _) in enumerate(_STATUS.iter_unpack(statuses)) if s)
            raise failure(self._launchers[number].binary.entry, number, status)

    def _queue(self, first: int, stop: int, events: _Events | None) -> None:
        device, counts = self._device, self._counts
        values = [device.value_of(word) for word in counts.words]
        if (number := counts.first_overflow(values)) is not None:
            raise failure(self._launchers[number].binary.entry, number, TOO_MANY_ROWS)
        with device._memory_lock:
            counts.forget_written()
        graph, times = None, tuple(device.value_of(word) for word, _ in self._loops.values())
        if events is not None:
            graph = self._timed_graph(self._choose(first, stop, counts.exactly(values), times), events)
        elif not device.debug and max(values, default=0) <= GRAPH_ROWS:
            key = first, stop, counts.buckets(values), times
            graph = self._graphs.find(key, lambda: self._capture(self._choose(*key)))
        if graph is None:
            self._launch_directly(self._choose(first, stop, counts.exactly(values), times), events or {})
            return
        try:
            self._context.call("cuGraphLaunch", graph, device.stream.handle)
        finally:
            if events is not None:
                discard(self._context, graph)

    def _choose(self, first: int, stop: int, buckets: Sequence[Bucket], times: Sequence[int]) -> _Chosen:
        """Also loads their kernels, which is not to be done during a capture."""
        chosen, numbers = [], list(range(first, stop))
        for (last, (_, calls)), count in reversed(list(zip(self._loops.items(), times, strict=True))):
            if first <= last < stop:
                numbers[last + 1 - first : last + 1 - first] = [*range(last + 1 - calls, last + 1)] * (count - 1)
        for number in numbers:
            launcher, word = self._launchers[number], self._counts.followed[number]
            if launcher.runs_for(bucket := None if word is None else buckets[word]):
                launcher.load(self._device.modules)
                chosen.append((number, bucket))
        return chosen

    def _timed_graph(self, chosen: _Chosen, events: _Events) -> Any:
        """Launched one by one, short calls would be charged for the time that the GPU waits for Python."""
        for number in dict(chosen):
            events[number] = self._context.event(timed=True), self._context.event(timed=True)
        return None if self._device.debug else self._capture(chosen, events)

    def _capture(self, chosen: _Chosen, events: _Events | None = None) -> Any:
        if not chosen:
            return None
        return capture(self._context, self._device.capture_stream, partial(self._launch, chosen, events or {}))

    def _launch(self, chosen: _Chosen, events: _Events, stream: Stream) -> None:
        context, kinds = self._context, self._context.api.CUevent_record_flags
        # Unless it is external, an event in a capture only orders streams, and keeps no time.
        kind = int(kinds.CU_EVENT_RECORD_DEFAULT if stream is self._device.stream else kinds.CU_EVENT_RECORD_EXTERNAL)
        for number, bucket in chosen:
            if events:
                context.call("cuEventRecordWithFlags", events[number][0], stream.handle, kind)
            self._launchers[number].launch(context, stream, bucket)
            if events:
                context.call("cuEventRecordWithFlags", events[number][1], stream.handle, kind)

    def _launch_directly(self, chosen: _Chosen, events: _Events) -> None:
        if not self._device.debug:
            self._launch(chosen, events, self._device.stream)
            return
        self._device.stream.synchronize()  # so that no kernel is blamed for earlier work
        for number, bucket in chosen:
            self._stop_if_aborted()
            try:
                self._launch([(number, bucket)], events, self._device.stream)
                self._finish()
            except DriverError as error:
                name = self._launchers[number].binary.entry
                raise KernelError(f"kernel {name} (call {number}) failed with {error.result}") from error

    def profile(self) -> list[Timing]:
        context = self._context
        events: _Events = {}
        with self._device._run_lock:
            try:
                self.run(events)
                with context:
                    seconds = {n: context.call("cuEventElapsedTime", *pair) / 1e3 for n, pair in events.items()}
            finally:
                for pair in events.values():
                    for event in pair:
                        context.destroy("cuEventDestroy", event)
        return [Timing(spent := seconds.get(number, 0.0), spent) for number in range(len(self._launchers))]

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        with self._device._run_lock:
            if not self._workspace.allocation.freed:
                self._device.free(self._workspace)  # which waits for the GPU
                self._graphs.close()
                self._statuses.close()
