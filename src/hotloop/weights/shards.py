"""Cuts a rank's shard out of the packed weights. No weight changes its value, so no result does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from hotloop.core.sizes import round_up
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.graph.ops import Parameter, ParameterShard
from hotloop.kernels.formats import GROUP, LINE, PANEL, RUN, Floats, Matrix, Rotated, Words
from hotloop.weights.layout import ALIGNMENT, packed_bytes

_COPIED_BYTES = 1 << 20
_Reader = Callable[[int, int], bytearray]  # reads a size in bytes at an offset


def _whole(parameter: Parameter) -> Parameter:
    return parameter.whole if isinstance(parameter, ParameterShard) else parameter


class WeightShard:
    """The part of a model's packed weights that one rank holds."""

    def __init__(self, parameters: Sequence[Parameter], matrices: Mapping[Parameter, Matrix]) -> None:
        """Takes the parameters of the rank's graph, and the matrices of the whole model."""
        self._wholes = matrices
        self.matrices = {
            p: Matrix(p.out_features, p.in_features, matrices[_whole(p)].format) for p in parameters if p.in_features
        }
        held = [p for p in parameters if not isinstance(p, ParameterShard) or p.matrices]
        self._sizes = {p: packed_bytes(p, self.matrices.get(p)) for p in held}
        self.size = sum(round_up(size, ALIGNMENT) for size in self._sizes.values())

    def load(self, device: Device, host: Device, packed: Mapping[Parameter, Buffer]) -> dict[Parameter, Buffer]:
        """Copies the shard from `host` into the rank's own memory, which is thus on its NUMA node or GPU."""
        memory, offset, buffers = device.allocate(self.size, "a rank's weights"), 0, {}
        for parameter, size in self._sizes.items():
            buffers[parameter] = own = memory.slice(offset, size)
            offset += round_up(size, ALIGNMENT)
            for start, data in self._cut(parameter, partial(_read, host, packed[_whole(parameter)])):
                device.write(own.slice(start), data)
        return buffers

    def _cut(self, parameter: Parameter, read: _Reader) -> Iterator[tuple[int, bytes | bytearray]]:
        """Yields pieces of one parameter's shard, each with its offset. The gaps are zeros."""
        if not isinstance(parameter, ParameterShard):
            size = self._sizes[parameter]
            yield from ((at, read(at, min(_COPIED_BYTES, size - at))) for at in range(0, size, _COPIED_BYTES))
            return
        rows = [row for run in parameter.runs for row in run]
        if not parameter.in_features:
            stored, kept = (4 * round_up(own.out_features, GROUP) for own in (parameter.whole, parameter))
            for index, vector in enumerate(parameter.matrices):
                yield index * kept, np.frombuffer(read(vector * stored, stored), np.uint32)[rows].tobytes()
            return
        whole, own = self._wholes[parameter.whole], self.matrices[parameter]
        for index, matrix in enumerate(parameter.matrices):
            for first in range(0, len(rows), PANEL):
                panel = _panel(whole, rows[first : first + PANEL], read, matrix * whole.stride)
                yield index * own.size + own.panel_offset(first), panel


def _read(device: Device, buffer: Buffer, offset: int, size: int) -> bytearray:
    device.read(buffer.slice(offset), data := bytearray(size))
    return data


def _panel(matrix: Matrix, rows: list[int], read: _Reader, start: int) -> bytes | bytearray:
    """Builds a panel from these rows of a packed matrix, which must be in ascending order."""
    if len(rows) == PANEL and rows[0] % PANEL == 0 and rows[-1] == rows[0] + PANEL - 1:
        return read(start + matrix.panel_offset(rows[0]), matrix.panel_bytes)
    lanes, panel = _bytes_by_lane(matrix), np.zeros(matrix.panel_bytes, np.uint8)
    for lane, row in enumerate(rows):
        source = np.frombuffer(read(start + matrix.panel_offset(row), matrix.panel_bytes), np.uint8)
        panel[lanes[lane]] = source[lanes[row % PANEL]]
    return panel.tobytes()


@cache
def _bytes_by_lane(matrix: Matrix) -> NDArray[np.intp]:
    """Returns, for each row of a panel, the offsets of its bytes."""

    def lanes(size: int, each: int) -> NDArray[np.intp]:
        return np.arange(size) // each % PANEL

    format = matrix.format
    if isinstance(format, Floats):
        pattern = lanes(format.block_bytes, format.dtype.size)
    elif isinstance(format, Words):
        pattern = lanes(LINE, 4)
    elif isinstance(format, Rotated):
        runs = np.concatenate([lanes(format.head_bytes, 1), lanes(RUN * format.block_bytes, 4)])
        pattern = np.concatenate([np.resize(runs, matrix.units_offset), lanes(LINE, 4)])
    else:
        factors = lanes(format.block_bytes - format.scales_offset, format.factor_bytes)
        coded = lanes(2 * LINE, 4), lanes(2 * PANEL, 2), lanes(LINE, 1)
        block = *(coded if format.codebook else [lanes(format.scales_offset, 4)]), factors
        pattern = np.concatenate([lanes(format.head_bytes, format.unit_bytes or format.factor_bytes), *block * RUN])
    return np.argsort(np.resize(pattern, matrix.panel_bytes), kind="stable").reshape(PANEL, -1)
