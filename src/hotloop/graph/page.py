"""Where each layer keeps its share of a page of KV."""

from typing import NamedTuple

from hotloop.core.sizes import round_up
from hotloop.graph.ops import Attend, Tensor, in_order
from hotloop.graph.program import State

_ALIGNMENT = 4096  # Keys and values are read a sixth slower if they straddle the processor's own pages.


class PageLayout(NamedTuple):
    size: int
    states: dict[Tensor, tuple[State, State]]  # of each layer's keys and values, and of their scales


def lay_out_page(output: Tensor, keeps_state: bool = True) -> PageLayout:
    """All scales come last, which keeps the rest aligned. Without `keeps_state`, layers lie on top of each other."""
    layers = {tensor: tensor.op.heads for tensor in in_order(output) if isinstance(tensor.op, Attend)}
    states, end = {}, 0
    data, scales = 0, sum(heads.data_bytes for heads in layers.values())
    for tensor, heads in layers.items():
        if not keeps_state:
            data, scales = 0, heads.data_bytes
        states[tensor] = State(data), State(scales)
        data, scales = data + heads.data_bytes, scales + heads.scale_bytes
        end = max(end, scales)
    return PageLayout(round_up(end, _ALIGNMENT), states)
