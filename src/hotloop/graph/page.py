"""Decides which layers share a block table, and where each layer keeps its state in a page of the KV cache."""

from typing import NamedTuple

from hotloop.abi.batch import KVCacheSpec
from hotloop.core.sizes import round_up
from hotloop.graph.ops import StatefulOp, Tensor, in_order
from hotloop.graph.program import CacheOffset

_ALIGNMENT = 4096  # Keys and values are read a sixth slower if they straddle the processor's own pages.


class PageLayout(NamedTuple):
    """The groups of layers that share a block table, and the layout of each group's pages."""

    groups: tuple[KVCacheSpec, ...]  # full KV, then sliding windows, then recurrent state, as far as the model has them
    sizes: tuple[int, ...]  # the bytes in each group's page
    states: dict[Tensor, tuple[CacheOffset, CacheOffset]]  # where each layer's data and its scales start


def lay_out_pages(output: Tensor, keeps_state: bool = True) -> PageLayout:
    """Places every stateful layer. Without `keeps_state`, layers overlap unless a later layer reads their state."""
    layers = {tensor: tensor.op for tensor in in_order(output) if isinstance(tensor.op, StatefulOp)}
    groups = sorted({op.cache_spec() for op in layers.values()}, key=lambda group: (group.recurrent, group.window or 0))
    offsets: dict[object, tuple[CacheOffset, CacheOffset]] = {}
    names = {tensor: op.shares or (tensor if keeps_state else op.heads) for tensor, op in layers.items()}
    sizes = []
    for number, group in enumerate(groups):
        kept = {names[tensor]: op.heads for tensor, op in layers.items() if op.cache_spec() == group}
        data, scales = 0, sum(heads.data_bytes for heads in kept.values())  # Scales come last, to keep data aligned.
        for name, heads in kept.items():
            offsets[name] = CacheOffset(number, data), CacheOffset(number, scales)
            data, scales = data + heads.data_bytes, scales + heads.scale_bytes
        sizes.append(round_up(scales, _ALIGNMENT))
    return PageLayout(tuple(groups), tuple(sizes), {tensor: offsets[name] for tensor, name in names.items()})
