"""Holds the memory through which rows reach their experts in a mixture-of-experts layer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from hotloop.graph.ops import Parameter, Route
from hotloop.graph.program import Count, KernelCall, Mixture, Region, Source, StepBuffers
from hotloop.kernels.formats import Matrix
from hotloop.kernels.moe import SOFTMAX, ChooseExperts, ExpertTile, SortByExpert
from hotloop.kernels.operations import RowRange
from hotloop.lang.tracer import Kernel


class ExpertRouter(NamedTuple):
    """A device's routing kernels, and the sizes of `ExpertTile` that its matmuls take."""

    choose: type[ChooseExperts]
    sort: type[SortByExpert]
    ranges: tuple[RowRange, ...]
    tile_rows: int


class Routing:
    """The regions that hold one layer's choices of experts, their weights, their slots and the matmuls' tiles."""

    def __init__(self, op: Route, experts: int, rows: Count, router: ExpertRouter) -> None:
        self.op, self.experts, self.top_k, self.rows, self._router = op, experts, op.top_k, rows, router
        slots = rows.capacity * op.top_k
        self.choices, self.slots, self.weights = (Region(4 * slots) for _ in range(3))
        self.starts = Region.words(experts + 1)  # the first slot of each expert
        self._counts = Region.words(len(router.ranges) + 1)
        self.slot_count = Count(self._counts, len(router.ranges), slots)
        self._max_tiles = min(slots, experts + slots // router.tile_rows)
        self._tiles = [Region(4 * len(ExpertTile) * self._max_tiles) for _ in router.ranges]

    def chooser(self) -> Kernel:
        """Returns the kernel that finds each row's experts and their weights."""
        if self.op.gating == SOFTMAX:
            return self._router.choose(self.experts, self.top_k, self.op.renormalise)
        from hotloop.kernels.gating import ChooseGated  # Most models need not wait for this.

        return ChooseGated(self.experts, self.top_k, self.op.renormalise, self.op.gating)

    def sort(self, header: StepBuffers, stable: bool = False) -> KernelCall:
        """Returns the call that gives each choice its slot, and lists the tiles."""
        arguments: dict[str, Source] = {"row_counts": self.rows.region, "word": self.rows.word, "choices": self.choices}
        arguments |= {"slots": self.slots, "starts": self.starts}
        arguments |= {"counts": self._counts} | {f"tiles{n}": tiles for n, tiles in enumerate(self._tiles)}
        kernel = self._router.sort(self.experts, self.top_k, self._router.ranges, self._router.tile_rows, stable)
        return header.once("sort", kernel, arguments)

    def fetch(self, header: StepBuffers, matrices: Mapping[Parameter, Matrix], read_ahead: int) -> KernelCall:
        """Returns the call that starts to read the chosen experts' matrices from disk. Only a CPU has it."""
        from hotloop.device.cpu.host import c_function
        from hotloop.kernels.cpu.fetch import FetchExperts

        arguments: dict[str, Source] = {f"weight{n}": weight for n, weight in enumerate(matrices)}
        arguments |= {"starts": self.starts, "advise": c_function("posix_madvise"), "piece": read_ahead}
        kernel = FetchExperts(tuple(matrices.values()), self.experts)
        return replace(header.once("fetch", kernel, arguments), tasks=self.experts)

    def tiles(self) -> Iterator[tuple[RowRange, Region, Count, Mixture]]:
        """Yields a list of tiles for each range of rows, since each range has a tiling of its own."""
        for n, (rows, tiles) in enumerate(zip(self._router.ranges, self._tiles, strict=True)):
            if rows.min_rows <= self.rows.capacity:
                mixture = Mixture(self.rows, self.experts, self.top_k, rows.min_rows, rows.max_rows)
                yield rows, tiles, Count(self._counts, n, self._max_tiles), mixture
