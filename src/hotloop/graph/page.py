"""Which layers share a block table, and where each keeps its state in the pages of its group."""

from typing import NamedTuple

from hotloop.abi.batch import KVCacheSpec
from hotloop.core.sizes import round_up
from hotloop.graph.ops import Attention, GatedDeltaRule, Tensor, in_order
from hotloop.graph.program import State

_ALIGNMENT = 4096  # Keys and values are read a sixth slower if they straddle the processor's own pages.


class PageLayout(NamedTuple):
    groups: tuple[KVCacheSpec, ...]  # full KV, then windows, then recurrent state, as far as the model has them
    sizes: tuple[int, ...]  # of each group's page
    states: dict[Tensor, tuple[State, State]]  # of each layer's keys and values, and of their scales


def _group(op: Attention | GatedDeltaRule) -> KVCacheSpec:
    return KVCacheSpec(recurrent=True) if isinstance(op, GatedDeltaRule) else KVCacheSpec(op.heads.window)


def lay_out_pages(output: Tensor, keeps_state: bool = True) -> PageLayout:
    """Without `keeps_state`, layers lie on top of each other, unless a later one reads them."""
    layers = {tensor: tensor.op for tensor in in_order(output) if isinstance(tensor.op, Attention | GatedDeltaRule)}
    groups = sorted({_group(op) for op in layers.values()}, key=lambda group: (group.recurrent, group.window or 0))
    places: dict[object, tuple[State, State]] = {}
    names = {t: getattr(op, "shares", "") or (t if keeps_state else op.heads) for t, op in layers.items()}
    sizes = []
    for number, group in enumerate(groups):
        kept = {names[tensor]: op.heads for tensor, op in layers.items() if _group(op) == group}
        data, scales = 0, sum(heads.data_bytes for heads in kept.values())  # which come last, to keep the rest aligned
        for name, heads in kept.items():
            places[name] = State(number, data), State(number, scales)
            data, scales = data + heads.data_bytes, scales + heads.scale_bytes
        sizes.append(round_up(scales, _ALIGNMENT))
    return PageLayout(tuple(groups), tuple(sizes), {tensor: places[name] for tensor, name in names.items()})
