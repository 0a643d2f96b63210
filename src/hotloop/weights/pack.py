"""Converts a checkpoint's tensors to the kernels' formats, one strip of bounded size at a time."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from heapq import merge
from operator import itemgetter
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop.abi.dtypes import DType
from hotloop.core.errors import CheckpointError, KernelError
from hotloop.core.sizes import round_up
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.kernels.cpu.fit import Fit, shape_arguments
from hotloop.kernels.cpu.pack import Pack
from hotloop.kernels.formats import PANEL, PLANES, ROW_MULTIPLE, Floats, Matrix, Rotated, Words
from hotloop.weights.layout import Entry, common_type, interleaved
from hotloop.weights.quant.calibration import Calibration, CalibrationSample
from hotloop.weights.quant.method import Rows
from hotloop.weights.tensors import StoredTensor

STRIP_BYTES = 8 << 20
_REPACKED_BYTES = 1 << 18  # NumPy's passes over a strip should stay in the cache
_MAX_THREADS = 4  # that repack; more would only wait for the GIL

Pieces: TypeAlias = Generator[tuple[int, bytes | bytearray], None, None]


def pack(device: Device, entries: Sequence[Entry], sample: CalibrationSample | None) -> Pieces:
    """Yields pieces of the packed weights in ascending order, each with its offset. The gaps are zeros."""
    with ExitStack() as stack:
        calibration = sample and stack.enter_context(closing(Calibration(device, entries, sample)))
        for entry in calibration.stand_ins if calibration else []:
            deque(_placed_pieces(device, entry, calibration), maxlen=0)
        for group in interleaved(entries):
            with ExitStack() as own:
                *earlier, last = (own.enter_context(closing(_placed_pieces(device, e, calibration))) for e in group)
                # A matrix is fitted to what the earlier ones compute, so those must be packed whole first.
                streams = map(list, earlier) if calibration else earlier
                yield from merge(*streams, last, key=itemgetter(0))


def _placed_pieces(device: Device, entry: Entry, calibration: Calibration | None) -> Pieces:
    kept = calibration and calibration.keep(entry)
    size, gap = (entry.matrix.size, entry.matrix.gap) if entry.matrix else (entry.size, 0)
    with closing(_pack_entry(device, entry, calibration)) as pieces:
        for offset, data in pieces:
            if kept:
                device.write(kept.slice(offset), data)
            yield entry.offset + offset + offset // size * gap, data


def _pack_entry(device: Device, entry: Entry, calibration: Calibration | None) -> Pieces:
    """Yields the entry's pieces, at the offsets that they would have with no gaps between experts."""
    if not (matrix := entry.matrix):
        vectors = [source.vector() for source in entry.sources]
        for source, vector in zip(entry.sources, vectors, strict=True):
            if not np.isfinite(vector).all():
                raise CheckpointError(f"{source} holds NaN or infinity")
        stacks = vectors if entry.parameter.experts else [np.concatenate(vectors)]
        yield 0, b"".join(stack.tobytes().ljust(entry.size // len(stacks), b"\0") for stack in stacks)
        return
    if entry.repacked:
        yield from _repack(entry, matrix, device.properties.threads)
        return
    format, is_calibrated = matrix.format, entry.calibrated
    for index, sources in enumerate(entry.stacks):
        with ExitStack() as stack:
            dtype = format.dtype if isinstance(format, Floats) else common_type(sources)
            if is_calibrated:
                assert calibration and not isinstance(format, Floats | Words)
                given = stack.enter_context(calibration.inputs_of(entry, index))
                pieces = _convert(device, sources, matrix, Fit(dtype, format), given)
            else:
                assert not isinstance(format, Rotated)
                pieces = _convert(device, sources, matrix, Pack(dtype, format), {})
            with _blaming(sources, matrix):
                for offset, data in stack.enter_context(closing(pieces)):
                    yield index * matrix.size + offset, data


@contextmanager
def _blaming(sources: Sequence[StoredTensor], matrix: Matrix) -> Iterator[None]:
    """Names the tensors if a value cannot be packed."""
    try:
        yield
    except (KernelError, FloatingPointError) as error:
        names = " or ".join(map(str, sources))
        raise CheckpointError(f"{names} holds NaN, infinity or a value too large for {matrix.format}") from error


def _repack(entry: Entry, matrix: Matrix, threads: int) -> Pieces:
    """Reads the strips on this thread, while others move their bits."""

    def moved(sources: Sequence[StoredTensor], offset: int, rows: Rows) -> tuple[int, bytes]:
        with _blaming(sources, matrix):
            return offset, sources[0].method.repack(rows)

    pending: deque[Future[tuple[int, bytes]]] = deque()
    with ThreadPoolExecutor(min(threads, _MAX_THREADS)) as pool:
        for index, sources in enumerate(entry.stacks):
            for first, rows in _Strips(sources, matrix, None):
                pending.append(pool.submit(moved, sources, index * matrix.size + matrix.panel_offset(first), rows))
                if len(pending) > 4 * _MAX_THREADS:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _convert(
    device: Device, sources: Sequence[StoredTensor], matrix: Matrix, kernel: Pack | Fit, given: dict[str, Buffer | int]
) -> Pieces:
    strips = _Strips(sources, matrix, kernel.dtype)
    source_bytes, out_bytes = strips.panels * PANEL * strips.row_bytes, strips.panels * matrix.panel_bytes
    with device.temporary(source_bytes, "packing") as source, device.temporary(out_bytes, "packing") as out:
        given = given | {"source": source, "out": out} | shape_arguments(matrix)
        for first, rows in strips:
            device.write(source, rows.data)
            device.launch(Call(kernel, given, len(rows) // PANEL))
            device.read(out, packed := bytearray(len(rows) // PANEL * matrix.panel_bytes))
            yield matrix.panel_offset(first), packed


def _reader(source: StoredTensor) -> Callable[[int, int], Rows]:
    """Returns a function that reads rows. A small matrix is read at once, since its planes take its rows in turn."""
    read = source.row_reader()
    if source.shape[0] * source.row_bytes > 2 * STRIP_BYTES:
        return read
    whole = read(0, source.shape[0])
    return lambda first, stop: whole[first:stop]


class _Strips:
    """Reads stacked sources a few consecutive panels of a plane at a time, as `dtype` or else as they are stored."""

    def __init__(self, sources: Sequence[StoredTensor], matrix: Matrix, dtype: DType | None) -> None:
        self._readers, self._dtype = [(source, _reader(source)) for source in sources], dtype
        self._padded = round_up(matrix.out_features, ROW_MULTIPLE)
        self.row_bytes = matrix.in_features * dtype.size if dtype else sources[0].row_bytes
        limit = STRIP_BYTES if dtype else _REPACKED_BYTES
        self.panels = min(self._padded // ROW_MULTIPLE, max(1, limit // (PANEL * self.row_bytes)))

    def __iter__(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yields the number of each strip's first row, and its rows."""
        for plane in range(PLANES):
            firsts = range(plane * PANEL, self._padded, ROW_MULTIPLE)
            for strip in (firsts[start : start + self.panels] for start in range(0, len(firsts), self.panels)):
                panels = np.zeros((len(strip), PANEL, self.row_bytes), np.uint8)
                for panel, first in zip(panels, strip, strict=True):
                    self._fill(panel, first)
                yield strip[0], panels.reshape(-1, self.row_bytes)

    def _fill(self, panel: NDArray[np.uint8], first: int) -> None:
        """Reads the rows from `first` on into a panel. Rows past the end of the last source stay zero."""
        for source, read in self._readers:
            low, high = max(first, 0), min(first + PANEL, source.shape[0])
            if low < high:
                panel[low - first : high - first] = self._converted(source, read(low, high))
            first -= source.shape[0]

    def _converted(self, source: StoredTensor, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if source.dtype is self._dtype:
            return rows
        with np.errstate(all="ignore"):  # the kernel refuses infinity
            values = source.method.dequantize(rows)
            return values.astype(np.float16 if self._dtype is DType.F16 else np.float32).view(np.uint8)
