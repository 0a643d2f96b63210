"""Packs a checkpoint, one bounded strip at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from hotloop.core.dtypes import DType
from hotloop.core.errors import CheckpointError, KernelError
from hotloop.core.sizes import round_up
from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.kernels.cpu.pack import Pack
from hotloop.kernels.formats import PANEL, ROW_MULTIPLE, Matrix
from hotloop.weights.layout import Entry, common_type

STRIP_BYTES = 8 << 20


def pack(device: Device, entries: Sequence[Entry]) -> Iterator[tuple[int, bytes | bytearray]]:
    """Yields pieces of the packed weights in ascending order, each with its offset. The gaps are zeros."""
    for entry in entries:
        if entry.matrix:
            yield from _pack_matrix(device, entry, entry.matrix)
            continue
        vector = np.concatenate([source.dtype.widen(source.read(0, source.shape[0])) for source in entry.sources])
        if not np.isfinite(vector).all():
            raise CheckpointError(f"tensor {entry.parameter.name} holds NaN or infinity")
        yield entry.offset, vector.tobytes().ljust(entry.size, b"\0")


def _pack_matrix(device: Device, entry: Entry, matrix: Matrix) -> Iterator[tuple[int, bytearray]]:
    dtype = getattr(matrix.format, "dtype", None) or common_type({source.dtype for source in entry.sources})
    row_bytes = matrix.inputs * dtype.size
    strip_rows = round_up(min(matrix.outputs, max(1, STRIP_BYTES // row_bytes)), ROW_MULTIPLE)
    with ExitStack() as stack:
        stack.callback(device.free, source := device.allocate(strip_rows * row_bytes, "packing"))
        stack.callback(device.free, out := device.allocate(strip_rows // PANEL * matrix.panel_bytes, "packing"))
        for first in range(0, matrix.outputs, strip_rows):
            rows = min(strip_rows, matrix.outputs - first)
            panels = round_up(rows, ROW_MULTIPLE) // PANEL
            for row, data in _read_rows(entry, first, first + rows, matrix.inputs, dtype):
                device.write(source.slice((row - first) * row_bytes), data)
            arguments = {"source": source, "out": out}
            try:
                device.launch(
                    Call(Pack(dtype, matrix.format), {**arguments, "rows": rows, "inputs": matrix.inputs}, panels)
                )
            except KernelError as error:
                raise CheckpointError(
                    f"tensor {entry.parameter.name} holds NaN, infinity or a value too large for {matrix.format}"
                ) from error
            device.read(out, packed := bytearray(panels * matrix.panel_bytes))
            yield entry.offset + first // PANEL * matrix.panel_bytes, packed


def _read_rows(entry: Entry, first: int, stop: int, inputs: int, dtype: DType) -> Iterator[tuple[int, bytes]]:
    """Those rows of the stacked sources, as runs that each start at the given row."""
    start = 0
    for source in entry.sources:
        low, high = max(first, start), min(stop, start + source.shape[0])
        if low < high:
            data = source.read((low - start) * inputs, (high - low) * inputs)
            yield low, data if source.dtype is dtype else source.dtype.widen(data).tobytes()
        start += source.shape[0]
