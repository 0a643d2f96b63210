"""Packs a checkpoint, one bounded strip at a time."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TypeAlias

import numpy as np

from hotloop.core.dtypes import DType
from hotloop.core.errors import CheckpointError, KernelError
from hotloop.core.sizes import round_up
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.kernels.cpu.pack import Fit, Pack
from hotloop.kernels.formats import PANEL, PLANES, ROW_MULTIPLE, Floats, Matrix, Quantized
from hotloop.weights.calibrate import Calibration, Sample
from hotloop.weights.layout import Entry, common_type, matrices_of

STRIP_BYTES = 8 << 20


Pieces: TypeAlias = Generator[tuple[int, bytes | bytearray], None, None]


def pack(device: Device, entries: Sequence[Entry], sample: Sample | None) -> Pieces:
    """Yields pieces of the packed weights in ascending order, each with its offset. The gaps are zeros."""
    with ExitStack() as stack:
        calibration = (
            stack.enter_context(closing(Calibration(device, matrices_of(entries), sample))) if sample else None
        )
        for entry in entries:
            kept = calibration and calibration.keep(entry)
            with closing(_pack_entry(device, entry, calibration)) as pieces:
                for offset, data in pieces:
                    if kept:
                        device.write(kept.slice(offset), data)
                    yield entry.offset + offset, data


def _pack_entry(device: Device, entry: Entry, calibration: Calibration | None) -> Pieces:
    if not (matrix := entry.matrix):
        vector = np.concatenate([source.dtype.widen(source.read(0, source.shape[0])) for source in entry.sources])
        if not np.isfinite(vector).all():
            raise CheckpointError(f"tensor {entry.parameter.name} holds NaN or infinity")
        yield 0, vector.tobytes().ljust(entry.size, b"\0")
        return
    format = matrix.format
    dtype = format.dtype if isinstance(format, Floats) else common_type({source.dtype for source in entry.sources})
    if entry.fitted:
        assert calibration and isinstance(format, Quantized)
        with calibration.inputs_of(entry.parameter, matrix) as found:
            yield from _pack_matrix(device, entry, matrix, Fit(dtype, format), found)
    else:
        yield from _pack_matrix(device, entry, matrix, Pack(dtype, format), {})


def _pack_matrix(
    device: Device, entry: Entry, matrix: Matrix, kernel: Pack | Fit, arguments: dict[str, Buffer | int]
) -> Pieces:
    format, dtype = matrix.format, kernel.dtype
    row_bytes, padded = matrix.inputs * dtype.size, round_up(matrix.outputs, ROW_MULTIPLE)
    most = min(padded // ROW_MULTIPLE, max(1, STRIP_BYTES // (PANEL * row_bytes)))  # panels in a strip
    with ExitStack() as stack:
        stack.callback(device.free, source := device.allocate(most * PANEL * row_bytes, "packing"))
        stack.callback(device.free, out := device.allocate(most * matrix.panel_bytes, "packing"))
        for plane in range(PLANES):
            firsts = range(plane * PANEL, padded, ROW_MULTIPLE)
            for strip in (firsts[start : start + most] for start in range(0, len(firsts), most)):
                for panel, first in enumerate(strip):
                    rows = b"".join(_read_rows(entry, first, first + PANEL, matrix.inputs, dtype))
                    device.write(source.slice(panel * PANEL * row_bytes), rows.ljust(PANEL * row_bytes, b"\0"))
                call = Call(kernel, arguments | {"source": source, "out": out, "inputs": matrix.inputs}, len(strip))
                try:
                    device.launch(call)
                except KernelError as error:
                    fault = f"holds NaN, infinity or a value too large for {format}"
                    raise CheckpointError(f"tensor {entry.parameter.name} {fault}") from error
                device.read(out, packed := bytearray(len(strip) * matrix.panel_bytes))
                yield matrix.panel_offset(strip[0]), packed


def _read_rows(entry: Entry, first: int, stop: int, inputs: int, dtype: DType) -> Iterator[bytes]:
    """Those rows of the stacked sources, as far as there are any."""
    start = 0
    for source in entry.sources:
        low, high = max(first, start), min(stop, start + source.shape[0])
        if low < high:
            data = source.read((low - start) * inputs, (high - low) * inputs)
            yield data if source.dtype is dtype else source.dtype.widen(data).tobytes()
        start += source.shape[0]
