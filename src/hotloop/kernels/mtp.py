"""Holds what an MTP head needs beyond a model's kernels: its paired input, and a cut of the output matrix."""

import math
from dataclasses import dataclass

from hotloop.core.sizes import ceil_div, round_up
from hotloop.kernels.formats import GROUP, ROW_MULTIPLE, Matrix
from hotloop.kernels.recurrent import RecurrentOperation, RecurrentTask, StateShape
from hotloop.kernels.rows import FloatInput, RowWriter
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import f32
from hotloop.lang.vectors import maximum, where

_WIDEST_BAND = 256


@dataclass(frozen=True, kw_only=True)
class LeadingRows(Matrix):
    """The first rows of a packed matrix, read where they lie. Its planes are as far apart as those of the whole."""

    whole_rows: int

    @property
    def plane_bytes(self) -> int:
        return ceil_div(self.whole_rows, ROW_MULTIPLE) * self.panel_bytes


@dataclass(frozen=True)
class LastHidden(StateShape):
    """The hidden state of a sequence's last token. A part is a band of neighbouring columns."""

    width: int

    @property
    def room(self) -> int:
        return round_up(self.width, GROUP)

    @property
    def parts(self) -> int:
        return self.room // self.state_floats

    @property
    def state_floats(self) -> int:
        return math.gcd(self.room, _WIDEST_BAND)


@dataclass(frozen=True)
class PairRows(RecurrentOperation[LastHidden]):
    """Puts each token's embedding beside the hidden state of the token before it. It serves all devices.

    A sequence that starts from no state is at its first token, which has no pair and gets zeros. But when `drafting`,
    it is continuing a draft, and its row of `hidden` is what the head made of the draft's last token.
    """

    drafting: bool

    def trace(self, k: Tracer) -> None:
        shape, band, task = self.heads, self.heads.state_floats, RecurrentTask(k, self.heads)
        embedded, hidden = (FloatInput(k, name, shape.width, indexed_by_row=False) for name in ("embedded", "hidden"))
        writer, restored = RowWriter(k, self.outputs, 2 * shape.room), k.workspace(f32, band)
        task.restore(restored, band)
        k.barrier()
        with task.blocks() as count, task.cells(count, band, GROUP) as (token, offset):
            row, column = task.row + token, task.part * band + offset
            embedding, own = ((rows[row] + column).load(GROUP) for rows in (embedded, hidden))
            previous = (restored + offset).load(GROUP)
            if self.drafting:
                previous = where(task.has_no_state, own, previous)
            else:
                is_first = row == task.first_row
                previous = where(is_first, previous, (hidden[maximum(row - 1, 0)] + column).load(GROUP))
                embedding = where(is_first & task.has_no_state, 0.0, embedding)
                with k.when(task.is_saved(token)):
                    (task.after(token) + offset).store(own)
            writer.store(row, column // GROUP, embedding)
            writer.store(row, (shape.room + column) // GROUP, previous)
