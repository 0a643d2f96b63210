"""Defines views, each of which describes one way in which a tensor is stored differently from how it is used.

A view reads nothing itself. It maps row numbers or values while a tensor is being packed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RowNumbers = NDArray[np.int_]


@dataclass(frozen=True)
class View:
    """The base of all views, which changes nothing. The rows of a vector are its elements."""

    def source_rows(self, rows: RowNumbers) -> RowNumbers:
        """Returns where these rows of the view are in the tensor beneath it."""
        return rows

    def source_length(self, length: int) -> int:
        """Returns how many rows the tensor beneath has, given how many the view has."""
        return length

    def map_values(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the values that the view shows for these stored values. Only vectors are mapped."""
        return values

    def undoes(self, earlier: "View") -> bool:
        """Returns whether this view and the one before it cancel out."""
        return False


class Transpose(View):
    """Swaps the rows and columns of a matrix. It must come before any view that maps rows."""

    def undoes(self, earlier: View) -> bool:
        return earlier == self


@dataclass(frozen=True)
class Shift(View):
    """Adds a constant to each value."""

    amount: float

    def map_values(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        return values + np.float32(self.amount)

    def undoes(self, earlier: View) -> bool:
        return earlier == Shift(-self.amount)


class LogOfNegative(View):
    """Recovers each value x from a stored -exp(x)."""

    def map_values(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.log(-values.astype(np.float64)).astype(np.float32)


@dataclass(frozen=True)
class Strided(View):
    """Takes `run` consecutive rows in every `period`, starting at row `first`, from a tensor of `length` rows."""

    length: int
    first: int
    run: int
    period: int

    def source_rows(self, rows: RowNumbers) -> RowNumbers:
        return self.first + rows // self.run * self.period + rows % self.run

    def source_length(self, length: int) -> int:
        return self.length


@dataclass(frozen=True)
class Collect(View):
    """Takes one run of rows from each of `count` periods, then another from each, and so on."""

    count: int
    period: int
    runs: tuple[range, ...]  # within a period

    def source_rows(self, rows: RowNumbers) -> RowNumbers:
        starts = np.arange(self.count)[:, None] * self.period
        return np.concatenate([(starts + np.arange(run.start, run.stop)).ravel() for run in self.runs])[rows]

    def source_length(self, length: int) -> int:
        return self.count * self.period


@dataclass(frozen=True)
class Gather(View):
    """Makes a vector of the elements at those places of a tensor, whose rows are taken as one run."""

    places: tuple[int, ...]

    def source_rows(self, rows: RowNumbers) -> RowNumbers:
        return np.asarray(self.places)[rows]


@dataclass(frozen=True)
class DeinterleaveHeads(View):
    """Shows the stored rows 2i and 2i + 1 of each head as its rows i and i + head_dim / 2."""

    head_dim: int
    skipped: int = 0  # how many rows come before each head, and stay where they are

    def source_rows(self, rows: RowNumbers) -> RowNumbers:
        within = rows % (self.skipped + self.head_dim) - self.skipped
        half, pair = np.divmod(within, self.head_dim // 2)
        return np.where(within < 0, rows, rows - within + 2 * pair + half)


@dataclass(frozen=True)
class GroupHeads(View):
    """Puts the heads of each group together, from row `first` on.

    The stored order is every group's first head, then every group's second, and so on.
    """

    first: int
    num_groups: int
    group_size: int
    head_dim: int

    def source_rows(self, rows: RowNumbers) -> RowNumbers:
        head, within = np.divmod(rows - self.first, self.head_dim)
        stored_head = head % self.group_size * self.num_groups + head // self.group_size
        return np.where(rows < self.first, rows, self.first + stored_head * self.head_dim + within)
