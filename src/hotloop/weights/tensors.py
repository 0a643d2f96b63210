"""Tensors in a checkpoint's files. They are read in strips and never mapped, which keeps packing small."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hotloop.core.dtypes import DType
from hotloop.core.errors import CheckpointError, reason
from hotloop.core.report import printable

FLOAT_TYPES = {"F32": DType.F32, "F16": DType.F16, "BF16": DType.BF16}


class Picked(NamedTuple):
    """Of so many `stored` rows, a `run` of them in every `period`, from `first` on."""

    stored: int
    first: int
    run: int
    period: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor or a part of one. `shape` and the fields after it say how the bytes are to be seen."""

    name: str  # in its file
    path: Path
    offset: int
    size: int  # in bytes
    type_name: str  # by safetensors or GGML, which agree on the floats
    shape: tuple[int, ...]  # outermost first
    transposed: bool = False
    paired_heads: int = 0  # if stored rows 2i and 2i + 1 of each of that many heads are rows i and i + size / 2
    shift: float = 0.0  # added to each value of a vector
    picked: Picked | None = None

    def __str__(self) -> str:
        return f"tensor {printable(self.name[:200])}"

    @property
    def dtype(self) -> DType | None:
        """None if it is quantised."""
        return FLOAT_TYPES.get(self.type_name)

    @property
    def row_bytes(self) -> int:
        return self.size // (self.picked.stored if self.picked else self.shape[0])

    def split(self, parts: int) -> list[Self]:
        """Evenly, along the outermost dimension."""
        size, shape = self.size // parts, (self.shape[0] // parts, *self.shape[1:])
        return [replace(self, offset=self.offset + n * size, size=size, shape=shape) for n in range(parts)]

    def read(self, start: int, size: int) -> bytes:
        try:
            with self.path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, self.offset + start)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {reason(error)}") from error
        if len(data) != size:
            raise CheckpointError(f"{self.path} was cut short while {self} was being read")
        return data

    def widen(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Rows of stored bytes as values."""
        if self.dtype:
            return self.dtype.widen(data.tobytes()).reshape(len(data), -1)
        import gguf  # slow to import

        with np.errstate(all="ignore"):  # whoever packs the values refuses NaN
            return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[self.type_name]), np.float32)

    def vector(self) -> NDArray[np.float32]:
        values = self.widen(np.frombuffer(self.read(0, self.size), np.uint8)[None])[0]
        values = np.asarray(values[self._stored_rows(0, self.shape[0])], np.float32)
        with np.errstate(invalid="ignore"):
            return values + np.float32(self.shift) if self.shift else values

    def row_reader(self) -> Callable[[int, int], NDArray[np.uint8]]:
        """For a matrix: from a first row and a stop, the bytes of those rows."""
        row_bytes = self.row_bytes
        if self.transposed:  # Only small matrices are stored so, and they are read whole.
            elements = np.frombuffer(self.read(0, self.size), np.uint8).view(f"u{row_bytes // self.shape[1]}")
            whole = np.ascontiguousarray(elements.reshape(self.shape[1], -1).T).view(np.uint8)
            return lambda first, stop: whole[self._stored_rows(first, stop)]

        def read(first: int, stop: int) -> NDArray[np.uint8]:
            wanted = self._stored_rows(first, stop)
            low, count = int(wanted.min()), int(wanted.max() - wanted.min()) + 1
            data = np.frombuffer(self.read(low * row_bytes, count * row_bytes), np.uint8).reshape(count, row_bytes)
            return data[wanted - low] if self.paired_heads or self.picked else data

        return read

    def _stored_rows(self, first: int, stop: int) -> NDArray[np.int_]:
        rows = np.arange(first, stop)
        if self.picked:
            rows = self.picked.first + rows // self.picked.run * self.picked.period + rows % self.picked.run
        if not self.paired_heads:
            return rows
        size = self.shape[0] // self.paired_heads
        return rows // size * size + rows % (size // 2) * 2 + rows % size // (size // 2)


def refuse_overlaps(tensors: Sequence[StoredTensor]) -> None:
    """They are those of one file."""
    reached = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset < reached:
            raise CheckpointError(f"{tensor.path} is damaged: {tensor} overlaps another")
        reached = tensor.offset + tensor.size


def by_name(tensors: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if (other := found.setdefault(tensor.name, tensor)) is not tensor:
            where = f"twice in {other.path}" if other.path == tensor.path else f"in both {other.path} and {tensor.path}"
            raise CheckpointError(f"{tensor} is {where}")
    return found
