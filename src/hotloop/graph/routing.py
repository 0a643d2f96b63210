"""The memory and calls through which rows reach their experts."""

from collections.abc import Iterator

from hotloop.graph.ops import Route
from hotloop.graph.program import Count, Header, Mixture, Region, Source, Step
from hotloop.kernels.cpu.experts import ChooseExperts, Share, SortByExpert
from hotloop.kernels.cpu.rowwise import TASK_ROWS
from hotloop.kernels.cpu.tiling import ROW_RANGES, SHARE_ROWS, RowRange


class Routing:
    def __init__(self, op: Route, experts: int, rows: Count) -> None:
        self._op, self.experts, self.chosen, self._rows = op, experts, op.chosen, rows
        slots = rows.capacity * op.chosen
        self.slots, self.weights = Region(4 * slots), Region(4 * slots)
        self._counts = Region(4 * (len(ROW_RANGES) + 1), lasting=True)
        self.slot_count = Count(self._counts, len(ROW_RANGES), slots)
        self._most_shares = min(slots, experts + slots // SHARE_ROWS)
        self._shares = [Region(4 * len(Share) * self._most_shares) for _ in ROW_RANGES]

    def steps(self, scores: Region, header: Header) -> list[Step]:
        choices, starts = Region(self.slots.size), Region(4 * (self.experts + 1), lasting=True)
        choose = ChooseExperts(self.experts, self.chosen, self._op.renormalise)
        sorting: dict[str, Source] = {"row_counts": self._rows.region, "word": self._rows.word, "choices": choices}
        sorting |= {"slots": self.slots, "starts": starts, "counts": self._counts}
        sorting |= {f"shares{n}": shares for n, shares in enumerate(self._shares)}
        always = header.sequence_count
        return [
            Step(
                "choose", choose, {"x": scores, "choices": choices, "weights": self.weights}, self._rows, 1, TASK_ROWS
            ),
            Step("sort", SortByExpert(self.experts, self.chosen), sorting, always, 1, always.capacity),
        ]

    def shares(self) -> Iterator[tuple[RowRange, Region, Count, Mixture]]:
        """Experts with one row, with few and with many each get the matmul that suits them."""
        for n, (rows, shares) in enumerate(zip(ROW_RANGES, self._shares, strict=True)):
            if rows.least <= self._rows.capacity:
                mixture = Mixture(self._rows, self.experts, self.chosen, rows.least, rows.most)
                yield rows, shares, Count(self._counts, n, self._most_shares), mixture
