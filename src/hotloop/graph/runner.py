"""A program bound to a device's memory: takes a batch, runs the plan, and gives back the samples."""

import struct
import time
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hotloop.core.batch import Batch, Sampled
from hotloop.core.sizes import round_up
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.device.plan import Call, HostFlag, Rows
from hotloop.graph.ops import Parameter
from hotloop.graph.program import Program, Region, Source, State, Step
from hotloop.kernels.formats import GROUP

_COUNTS, _RESULT, _PAIR = struct.Struct("<3i"), struct.Struct("<ifi"), struct.Struct("<if")
_MASK_PATIENCE, _PER_MASK = 2e-3, 2e-4  # seconds that a step waits, beyond its own work, for masks


class Runner:
    def __init__(self, program: Program, device: Device, weights: Mapping[Parameter, Buffer]) -> None:
        self.program, self.device, self.capacity, self._weights = program, device, program.capacity, weights
        offsets, size = program.layout()
        arena = device.allocate(size, "a step's activations")
        self.cache = device.allocate(program.page_bytes * self.capacity.pages, "the KV cache")
        self._buffers = {region: arena.slice(offset, region.size) for region, offset in offsets.items()}
        for region, buffer in self._buffers.items():
            if region.contents:
                device.write(buffer, region.contents)
        self.masks_ready = HostFlag()  # while it is clear, a step runs up to its sampling and waits there
        self.masks_ready.set()
        self.plan = device.plan([self._bind(step) for step in program.steps])
        self._shape: tuple[bytes, bytes] | None = None
        self._result_bytes = 4 * self.capacity.result_words

    def _resolve(self, source: Source) -> Buffer | int:
        if isinstance(source, Region):
            return self._buffers[source]
        if isinstance(source, State):
            return self.cache.slice(source.offset)
        return source if isinstance(source, int) else self._weights[source]

    def _bind(self, step: Step) -> Call:
        count = self._buffers[step.count.region].slice(4 * step.count.word, 4)
        rows = Rows(count, step.count.capacity, step.block, step.least, step.most)
        arguments = {name: self._resolve(source) for name, source in step.arguments.items()}
        return Call(step.kernel, arguments, step.tasks, rows, self.masks_ready if step.reads_masks else None)

    def run(self, batch: Batch) -> list[Sampled]:
        self.load(batch)
        if batch.masks:
            self._run_with_masks(batch)
        else:
            self.plan.run()
        return self._samples(batch)

    def _run_with_masks(self, batch: Batch) -> None:
        try:
            self.masks_ready.on_wait = partial(self._collect_masks, batch)
            self.masks_ready.clear()
            self.plan.run()
        finally:
            self.masks_ready.on_wait = None
            self.masks_ready.set()

    def _collect_masks(self, batch: Batch) -> None:
        deadline = time.monotonic() + _MASK_PATIENCE + _PER_MASK * len(batch.masks)
        for index, collect in enumerate(batch.masks):
            self.set_mask(index, collect(deadline))
        self.masks_ready.set()

    def load(self, batch: Batch) -> None:
        if batch.capacity is not self.capacity:
            raise ValueError("the batch was checked against another plan's capacity")
        if not batch.sequence_count:  # calls that count their work for later calls would be skipped
            raise ValueError("the batch is empty")
        write, buffers, header = self.device.write, self._buffers, self.program.header
        shape = _COUNTS.pack(len(batch.tokens), batch.sequence_count, batch.sample_count), batch.pages.tobytes()
        if shape != self._shape:  # most decode steps are like the one before
            self._shape = None
            write(buffers[header.counts], shape[0])
            write(buffers[header.pages], shape[1])
            self._shape = shape
        write(buffers[header.tokens], batch.tokens)
        write(buffers[header.sequences], batch.sequences)
        write(buffers[header.samples], batch.samples)
        if batch.adjustments:
            write(buffers[header.adjustments], batch.adjustments)

    def set_mask(self, index: int, bits: bytes) -> None:
        """A sample that names this mask may draw only the tokens whose bits are set, lowest bit first."""
        size = 4 * self.capacity.mask_words
        self.device.write(self._buffers[self.program.header.masks].slice(index * size, size), bits)

    def _samples(self, batch: Batch) -> list[Sampled]:
        data, start = bytearray(batch.sample_count * self._result_bytes), 0
        self.device.read(self._buffers[self.program.header.results], data)
        samples = []
        for count in batch.logprob_counts:
            token, logprob, rank = _RESULT.unpack_from(data, start)
            pairs = start + _RESULT.size
            top = list(_PAIR.iter_unpack(data[pairs : pairs + count * _PAIR.size])) if count > 0 else ()
            samples.append(Sampled(token, logprob, rank, top))
            start += self._result_bytes
        return samples

    def output(self, rows: int, width: int) -> NDArray[np.float32]:
        """The last step's logits, or whatever else the graph computes."""
        values = np.empty((rows, round_up(width, GROUP)), np.float32)
        self.device.read(self._buffers[self.program.logits], values.data)
        return values[:, :width]
