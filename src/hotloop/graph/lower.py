"""Lowers a graph to calls of a device's kernels."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from hotloop.core.batch import Capacity
from hotloop.core.rank import ALONE, Rank
from hotloop.device.device import Properties
from hotloop.graph.cpu import CpuLowering
from hotloop.graph.lowering import Lowering, Picker
from hotloop.graph.ops import Parameter, Tensor
from hotloop.graph.program import Program
from hotloop.kernels.formats import Matrix

_T = TypeVar("_T")


def by_name(tuned: Mapping[str, str]) -> Picker:
    def pick(operation: str, tilings: Sequence[_T]) -> _T:
        name = tuned.get(operation)
        return next((tiling for tiling in tilings if str(tiling) == name), tilings[0]) if name else tilings[0]

    return pick


def lowering_for(device: Properties) -> type[Lowering]:
    if not device.target.is_gpu:
        return CpuLowering
    from hotloop.graph.cuda import CudaLowering  # a start on a CPU need not import these kernels

    return CudaLowering


def lower(
    output: Tensor,
    matrices: Mapping[Parameter, Matrix],
    capacity: Capacity,
    device: Properties,
    pick: Picker | None = None,
    keeps_state: bool = True,
    rank: Rank = ALONE,
) -> Program:
    """Computes `output`, and samples from it if it has a row per sample. With a `rank`, it is that rank's shard.

    A program that runs a single step need not keep state. Each layer's KV then replaces that of the layer before.
    """
    kind = lowering_for(device)
    if rank.count > 1:
        from hotloop.graph.exchange import RankLowering

        kind = type(kind.__name__, (RankLowering, kind), {})
    return kind(output, matrices, capacity, device, pick or by_name({}), keeps_state, rank).program()
