"""The memory and calls through which rows reach their experts."""

from collections.abc import Iterator
from typing import NamedTuple

from hotloop.graph.ops import Route
from hotloop.graph.program import Count, Header, Mixture, Region, Source, Step
from hotloop.kernels.experts import ChooseExperts, Share, SortByExpert
from hotloop.kernels.operations import RowRange
from hotloop.kernels.rowwise import rows_per_task
from hotloop.lang.target import Target


class Router(NamedTuple):
    """A device's kernels, and the sizes of share that its matmuls take."""

    choose: type[ChooseExperts]
    sort: type[SortByExpert]
    ranges: tuple[RowRange, ...]
    share_rows: int


class Routing:
    def __init__(self, op: Route, experts: int, rows: Count, router: Router) -> None:
        self._op, self.experts, self.chosen, self._rows, self._router = op, experts, op.chosen, rows, router
        slots = rows.capacity * op.chosen
        self.slots, self.weights = Region(4 * slots), Region(4 * slots)
        self._counts = Region(4 * (len(router.ranges) + 1), lasting=True)
        self.slot_count = Count(self._counts, len(router.ranges), slots)
        self._most_shares = min(slots, experts + slots // router.share_rows)
        self._shares = [Region(4 * len(Share) * self._most_shares) for _ in router.ranges]

    def steps(self, scores: Region, header: Header, target: Target) -> list[Step]:
        choices, starts = Region(self.slots.size), Region(4 * (self.experts + 1), lasting=True)
        choose = self._router.choose(self.experts, self.chosen, self._op.renormalise)
        sorting: dict[str, Source] = {"row_counts": self._rows.region, "word": self._rows.word, "choices": choices}
        sorting |= {"slots": self.slots, "starts": starts, "counts": self._counts}
        sorting |= {f"shares{n}": shares for n, shares in enumerate(self._shares)}
        sort = self._router.sort(self.experts, self.chosen, self._router.ranges, self._router.share_rows)
        choosing, always = {"x": scores, "choices": choices, "weights": self.weights}, header.sequence_count
        return [
            Step("choose", choose, choosing, self._rows, 1, rows_per_task(target)),
            Step("sort", sort, sorting, always, 1, always.capacity),
        ]

    def shares(self) -> Iterator[tuple[RowRange, Region, Count, Mixture]]:
        """Experts with few rows and with many each get the matmul that suits them."""
        for n, (rows, shares) in enumerate(zip(self._router.ranges, self._shares, strict=True)):
            if rows.least <= self._rows.capacity:
                mixture = Mixture(self._rows, self.experts, self.chosen, rows.least, rows.most)
                yield rows, shares, Count(self._counts, n, self._most_shares), mixture
