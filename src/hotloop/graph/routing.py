"""The memory and calls through which rows reach their experts."""

from collections.abc import Iterator
from typing import NamedTuple

from hotloop.graph.ops import Route
from hotloop.graph.program import Count, Header, Mixture, Region, Source, Step
from hotloop.kernels.moe import ChooseExperts, ExpertTile, SortByExpert
from hotloop.kernels.operations import RowRange
from hotloop.kernels.rowwise import rows_per_task
from hotloop.lang.target import Target


class ExpertRouter(NamedTuple):
    """A device's kernels, and the sizes of share that its matmuls take."""

    choose: type[ChooseExperts]
    sort: type[SortByExpert]
    ranges: tuple[RowRange, ...]
    share_rows: int


class Routing:
    def __init__(self, op: Route, experts: int, rows: Count, router: ExpertRouter) -> None:
        self.op, self.experts, self.chosen, self.rows, self._router = op, experts, op.top_k, rows, router
        slots = rows.capacity * op.top_k
        self.choices, self.slots, self.weights = (Region(4 * slots) for _ in range(3))
        self._counts = Region(4 * (len(router.ranges) + 1), lasting=True)
        self.slot_count = Count(self._counts, len(router.ranges), slots)
        self._most_shares = min(slots, experts + slots // router.share_rows)
        self._shares = [Region(4 * len(ExpertTile) * self._most_shares) for _ in router.ranges]

    def choose(self, scores: Region, target: Target) -> Step:
        kernel = self._router.choose(self.experts, self.chosen, self.op.renormalise)
        arguments = {"x": scores, "choices": self.choices, "weights": self.weights}
        return Step("choose", kernel, arguments, self.rows, 1, rows_per_task(target))

    def sort(self, header: Header, stable: bool = False) -> Step:
        arguments: dict[str, Source] = {"row_counts": self.rows.region, "word": self.rows.word, "choices": self.choices}
        arguments |= {"slots": self.slots, "starts": Region(4 * (self.experts + 1), lasting=True)}
        arguments |= {"counts": self._counts} | {f"shares{n}": shares for n, shares in enumerate(self._shares)}
        kernel = self._router.sort(self.experts, self.chosen, self._router.ranges, self._router.share_rows, stable)
        return header.once("sort", kernel, arguments)

    def shares(self) -> Iterator[tuple[RowRange, Region, Count, Mixture]]:
        """Experts with few rows and with many each get the matmul that suits them."""
        for n, (rows, shares) in enumerate(zip(self._router.ranges, self._shares, strict=True)):
            if rows.least <= self.rows.capacity:
                mixture = Mixture(self.rows, self.experts, self.chosen, rows.least, rows.most)
                yield rows, shares, Count(self._counts, n, self._most_shares), mixture
