"""Computes the angles of rotary position embeddings (RoPE)."""

from dataclasses import dataclass

from hotloop.core.sizes import round_up
from hotloop.kernels.attention_metadata import SlotMapping
from hotloop.kernels.formats import GROUP
from hotloop.kernels.rowwise import task_rows
from hotloop.lang.maths import cos_sin
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import f32, f64, i32, i64


@dataclass(frozen=True)
class Rotation:
    """Writes each token's cosines, then its sines.

    It runs in every step, since a table for a long context is tens of MB.
    """

    pairs: int
    factor: float
    switches: bool = False  # whether a second set of frequencies follows, for the tokens that are flagged as long

    def trace(self, k: Tracer) -> None:
        slot_mapping = k.input("slot_mapping", i32, per_row=len(SlotMapping))
        frequencies = k.input("frequencies", f32, 2 * self.pairs if self.switches else self.pairs)
        is_long = k.input("is_long", i32, per_row=1) if self.switches else None
        stride = round_up(2 * self.pairs, GROUP)
        out = k.output("out0", f32, per_row=stride)
        lanes = next(lanes for lanes in (8, 4, 2, 1) if self.pairs % lanes == 0)
        with task_rows(k) as row, k.spread(0, self.pairs, lanes) as pair:
            own = frequencies if is_long is None else frequencies + (is_long[row] != 0).to(i64) * self.pairs
            # The angle is rounded to float32, as it was when the model was trained.
            angle = (own + pair).load(lanes) * slot_mapping[row * len(SlotMapping) + SlotMapping.POSITION].to(f32)
            for half, value in enumerate(cos_sin(k, angle.to(f64))):
                (out + (row * stride + half * self.pairs + pair)).store((value * self.factor).to(f32))
