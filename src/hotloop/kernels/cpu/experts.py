"""The stages of a mixture of experts, but for the matmul: choose, sort, dispatch and combine.

Each of a token's choices gets a slot, and slots are in order of expert. Only rows in slots pass from one stage to the
next, so an expert's run of them can be computed anywhere.
"""

from dataclasses import dataclass
from enum import IntEnum

from hotloop.core.sizes import round_up
from hotloop.kernels.cpu.rows import FloatInput, RowFormat, RowWriter, row_bytes
from hotloop.kernels.cpu.rowwise import task_rows
from hotloop.kernels.cpu.tiling import ROW_RANGES, SHARE_ROWS
from hotloop.kernels.formats import GROUP
from hotloop.lang.maths import exp
from hotloop.lang.primitives import fma
from hotloop.lang.tracer import CACHE_LINE, Tracer
from hotloop.lang.types import f32, i32, i64, u8
from hotloop.lang.values import Pointer, Value
from hotloop.lang.vectors import LANES, maximum, minimum, reduce, spans, total, where

_TAKEN = -(2**31)  # below the key of any score


class Share(IntEnum):
    """The words of a unit of the matmul: consecutive slots of one expert."""

    EXPERT = 0
    SLOT = 1
    SLOTS = 2


@dataclass(frozen=True)
class ChooseExperts:
    """Gives each row's `chosen` best experts, best first, and their softmax: over themselves, or else over all."""

    experts: int
    chosen: int
    renormalise: bool

    def trace(self, k: Tracer) -> None:
        x = FloatInput(k, "x", self.experts)
        choices, weights = k.output("choices", i32, per_row=self.chosen), k.output("weights", f32, per_row=self.chosen)
        keys, powers = (k.workspace(element, round_up(self.experts, LANES)) for element in (i32, f32))
        with task_rows(k) as row:
            own, scores = choices + row * self.chosen, x[row]
            with k.loop(0, self.experts, LANES) as start:
                # As integers in the same order, so that even NaN leads to distinct experts that exist.
                bits = (scores + start).load(LANES).view(i32)
                ordered = where(bits < 0, -(bits & 0x7FFFFFFF), bits)
                (keys + start).store(where(k.lane_numbers(LANES) + start < self.experts, ordered, _TAKEN))
            with k.loop(self.chosen) as choice:
                own[choice] = best = self._best(k, keys)
                keys[best] = _TAKEN

            sums = k.variable(f32[LANES], 0)
            with k.loop(0, self.experts, LANES) as start:
                (powers + start).store(power := exp(k, (scores + start).load(LANES) - scores[own[0]]))
                counts = k.lane_numbers(LANES) + start < self.experts
                if self.renormalise:
                    counts &= (keys + start).load(LANES) == _TAKEN
                sums.set(sums + where(counts, power, 0.0))
            with k.loop(self.chosen) as choice:
                weights[row * self.chosen + choice] = powers[own[choice]] / total(sums.get())

    def _best(self, k: Tracer, keys: Pointer) -> Value:
        """A tie goes to the lower expert."""
        tops, places = k.variable(i32[LANES], _TAKEN), k.variable(i32[LANES], 0)
        with k.loop(0, self.experts, LANES) as start:
            places.set(where((keys + start).load(LANES) > tops, k.lane_numbers(LANES) + start, places))
            tops.set(maximum(tops, (keys + start).load(LANES)))
        return reduce(minimum, where(tops == reduce(maximum, tops.get()), places, self.experts))


@dataclass(frozen=True)
class SortByExpert:
    """One task gives each choice its slot, and each expert its first. It lists the shares for each of `ROW_RANGES`.

    `counts` gets the length of each list, then the number of slots. So it must run even in a step with no rows, and
    reads their number itself.
    """

    experts: int
    chosen: int

    def trace(self, k: Tracer) -> None:
        used = k.input("row_counts", i32)[k.scalar("word")] * self.chosen
        choices, slots = k.input("choices", i32), k.output("slots", i32)
        starts, counts = k.output("starts", i32, self.experts + 1), k.output("counts", i32, len(ROW_RANGES) + 1)
        lists = [k.output(f"shares{n}", i32) for n in range(len(ROW_RANGES))]
        cursors = k.workspace(i32, self.experts)
        with k.loop(self.experts) as expert:
            cursors[expert] = 0
        with k.loop(used) as choice:
            cursors[choices[choice]] += 1

        starts[0], made = 0, [k.variable(i64, 0) for _ in lists]
        with k.loop(self.experts) as expert:
            first, rows = starts[expert], cursors[expert]
            cursors[expert], starts[expert + 1] = first, first + rows
            for sizes, shares, count in zip(ROW_RANGES, lists, made, strict=True):
                pieces = where((rows >= sizes.least) & (rows <= sizes.most), (rows - 1) // SHARE_ROWS + 1, 0)
                with k.loop(pieces) as piece:
                    low, high = ((piece + n) * rows // pieces for n in (0, 1))
                    for name, value in zip(Share, (expert, low + first, high - low), strict=True):
                        shares[count * len(Share) + name] = value
                    count.set(count + 1)
        for n, value in enumerate([*made, used]):
            counts[n] = value

        with k.loop(used) as choice:
            slots[choice] = cursors[choices[choice]]
            cursors[choices[choice]] += 1


@dataclass(frozen=True)
class Dispatch:
    """Copies each row to its slots, as it is, in each of its formats."""

    width: int
    chosen: int
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        slots = k.input("slots", i32, per_row=self.chosen)
        for n, format in enumerate(self.outputs):
            size = row_bytes(format, self.width)
            x, out = k.input(f"x{n}", u8, per_row=size), k.output(f"out{n}", u8, per_row=self.chosen * size)
            with task_rows(k) as row, k.loop(self.chosen) as choice:
                source, destination = x + row * size, out + slots[row * self.chosen + choice].to(i64) * size
                whole = size // CACHE_LINE * CACHE_LINE
                with k.loop(0, whole, CACHE_LINE) as offset:
                    (destination + offset).store((source + offset).load(CACHE_LINE))
                for rest, count in spans(size - whole):
                    (destination + (whole + rest)).store((source + (whole + rest)).load(count))


@dataclass(frozen=True)
class Combine:
    """Sums each row's slots by their weights, best expert first."""

    width: int
    chosen: int
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.width), RowWriter(k, self.outputs, self.width)
        slots, weights = k.input("slots", i32, per_row=self.chosen), k.input("weights", f32, per_row=self.chosen)
        with task_rows(k) as row, k.loop(writer.groups) as group:
            sums = k.variable(f32[GROUP], 0)
            with k.loop(row * self.chosen, (row + 1) * self.chosen) as choice:
                sums.set(fma(k, (x[slots[choice].to(i64)] + group * GROUP).load(GROUP), weights[choice], sums))
            writer.store(row, group, sums.get())
