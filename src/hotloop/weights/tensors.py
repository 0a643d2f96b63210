"""Tensors in a checkpoint's files. They are read in strips and never mapped, which keeps packing small."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hotloop.abi.dtypes import DType
from hotloop.core.errors import CheckpointError, reason
from hotloop.core.logging import printable

FLOAT_TYPES = {"F32": DType.F32, "F16": DType.F16, "BF16": DType.BF16}
NIBBLE_BYTES = 16  # in a block of MXFP4


class Picked(NamedTuple):
    """Of so many `stored` rows, a `run` of them in every `period`, from `first` on."""

    stored: int
    first: int
    run: int
    period: int


class Tiled(NamedTuple):
    """From row `first` on, heads of `size` rows come in so many `groups`, whose `members` are stored in turn."""

    first: int
    groups: int
    members: int
    size: int

    def stored(self, rows: NDArray[np.int_]) -> NDArray[np.int_]:
        head, within = np.divmod(rows - self.first, self.size)
        place = head % self.members * self.groups + head // self.members
        return np.where(rows < self.first, rows, self.first + place * self.size + within)


class Exponents(NamedTuple):
    """Where the scales of an MXFP4 tensor start, if they are not among its blocks."""

    path: Path
    offset: int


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
    tiled: Tiled | None = None  # of the rows that are picked from
    exponentiated: bool = False  # if each value x of a vector is stored as -exp(x)
    exponents: Exponents | None = None

    def __str__(self) -> str:
        return f"tensor {printable(self.name[:200])}"

    @property
    def dtype(self) -> DType | None:
        """None if it is quantised."""
        return FLOAT_TYPES.get(self.type_name)

    @property
    def paths(self) -> list[Path]:
        return [self.path, self.exponents.path] if self.exponents else [self.path]

    @property
    def view(self) -> tuple[object, ...]:
        """Which bytes it is and how they are seen, wherever its files are."""
        orders = self.transposed, self.paired_heads, self.picked, self.tiled
        return self.name, self.offset, self.exponents and self.exponents.offset, orders, self.shift, self.exponentiated

    @property
    def row_bytes(self) -> int:
        """As `row_reader` gives them."""
        return self._stored_row_bytes + (self._stored_row_bytes // NIBBLE_BYTES if self.exponents else 0)

    @property
    def _stored_row_bytes(self) -> int:
        return self.size // (self.picked.stored if self.picked else self.shape[0])

    def split(self, parts: int) -> list[Self]:
        """Evenly, along the outermost dimension."""
        size, shape = self.size // parts, (self.shape[0] // parts, *self.shape[1:])
        return [self._part(n * size, size, shape) for n in range(parts)]

    def _part(self, start: int, size: int, shape: tuple[int, ...]) -> Self:
        exponents = self.exponents and self.exponents._replace(offset=self.exponents.offset + start // NIBBLE_BYTES)
        return replace(self, offset=self.offset + start, size=size, shape=shape, exponents=exponents)

    def read(self, start: int, size: int) -> bytes:
        return self._read(self.path, self.offset + start, size)

    def _read(self, path: Path, offset: int, size: int) -> bytes:
        try:
            with path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {reason(error)}") from error
        if len(data) != size:
            raise CheckpointError(f"{path} was cut short while {self} was being read")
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
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.exponentiated:
                return np.log(-values.astype(np.float64)).astype(np.float32)
            return values + np.float32(self.shift) if self.shift else values

    def row_reader(self) -> Callable[[int, int], NDArray[np.uint8]]:
        """For a matrix: from a first row and a stop, the bytes of those rows. Blocks are as GGML lays them out."""
        row_bytes = self._stored_row_bytes
        if self.transposed:  # Only small matrices are stored so, and they are read whole.
            elements = np.frombuffer(self.read(0, self.size), np.uint8).view(f"u{row_bytes // self.shape[1]}")
            whole = np.ascontiguousarray(elements.reshape(self.shape[1], -1).T).view(np.uint8)
            return lambda first, stop: whole[self._stored_rows(first, stop)]

        def read(first: int, stop: int) -> NDArray[np.uint8]:
            wanted = self._stored_rows(first, stop)
            low, count = int(wanted.min()), int(wanted.max() - wanted.min()) + 1
            data = np.frombuffer(self.read(low * row_bytes, count * row_bytes), np.uint8).reshape(count, row_bytes)
            data = data[wanted - low] if self.paired_heads or self.picked or self.tiled else data
            if not self.exponents:
                return data
            (path, start), groups = self.exponents, row_bytes // NIBBLE_BYTES
            exponents = np.frombuffer(self._read(path, start + low * groups, count * groups), np.uint8)
            return _mxfp4_blocks(data, exponents.reshape(count, groups)[wanted - low])

        return read

    def _stored_rows(self, first: int, stop: int) -> NDArray[np.int_]:
        rows = np.arange(first, stop)
        if self.picked:
            rows = self.picked.first + rows // self.picked.run * self.picked.period + rows % self.picked.run
        if self.tiled:
            rows = self.tiled.stored(rows)
        if not self.paired_heads:
            return rows
        size = self.shape[0] // self.paired_heads
        return rows // size * size + rows % (size // 2) * 2 + rows % size // (size // 2)


def _mxfp4_blocks(nibbles: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A byte of `nibbles` holds two neighbours. One of GGML's holds a weight from each half of its block."""
    (first, second), low = nibbles.view(np.uint64).reshape(-1, 2).T, np.uint64(0x0F0F0F0F0F0F0F0F)
    blocks = np.empty((exponents.size, 1 + NIBBLE_BYTES), np.uint8)
    even, odd = (
        words.view(np.uint8) for words in (first & low | (second & low) << 4, first >> 4 & low | second & ~low)
    )
    blocks[:, 0] = exponents.ravel()
    blocks[:, 1:] = (odd.astype(np.uint16) << 8 | even).view(np.uint8).reshape(-1, NIBBLE_BYTES)
    return blocks.reshape(len(nibbles), -1)


def file_identity(path: Path) -> tuple[int, ...]:
    """Differs once the file has changed. The change time moves even when a tool puts the modification time back."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
