"""Reduces the rows of each text to one. Rows are added in their order, so a text's result depends on nothing else."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from hotloop.abi.batch import SampleField
from hotloop.kernels.attention_metadata import SlotMapping
from hotloop.kernels.formats import GROUP
from hotloop.kernels.rows import FloatInput, RowFormat, RowWriter
from hotloop.kernels.rowwise import task_rows
from hotloop.lang.primitives import fma, sqrt
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import f32, i32, i64
from hotloop.lang.vectors import maximum, where

# "sqrt mean" divides the sum by the root of the count, and "weighted mean" weighs each token by its position plus one.
PoolMode: TypeAlias = Literal["cls", "last", "max", "mean", "sqrt mean", "weighted mean"]


@dataclass(frozen=True)
class Pool:
    """Writes a row for each sample, from the run of rows that the sample names."""

    width: int
    mode: PoolMode
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.width, indexed_by_row=False), RowWriter(k, self.outputs, self.width)
        samples, places = k.input("samples", i32, per_row=len(SampleField)), k.input("slot_mapping", i32)
        with task_rows(k) as sample:
            record = samples + sample * len(SampleField)
            first = record[SampleField.ROW].to(i64)
            stop = first + maximum(record[SampleField.POOLED_ROWS].to(i64), 1)
            if self.mode in ("cls", "last"):  # These are the mean of one row.
                first, stop = (first, first + 1) if self.mode == "cls" else (stop - 1, stop)
            with k.spread(writer.groups) as group:
                result = k.variable(f32[GROUP], float("-inf") if self.mode == "max" else 0.0)
                weights = k.variable(f32, 0.0)
                with k.range(first, stop) as row:
                    values, weight = (x[row] + group * GROUP).load(GROUP), k.constant(f32, 1.0)
                    if self.mode == "weighted mean":
                        weight = weight + places[row * len(SlotMapping) + SlotMapping.POSITION].to(f32)
                    if self.mode == "max":  # A NaN stays, so that a failure shows.
                        result.set(where((values > result) | (values != values), values, result))
                    else:
                        result.set(fma(k, values, weight.splat(GROUP), result))
                    weights.set(weights + weight)
                divisor = sqrt(k, weights.get()) if self.mode == "sqrt mean" else weights.get()
                writer.store(sample, group, result.get() if self.mode == "max" else result / divisor)
