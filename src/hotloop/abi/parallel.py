"""Describes a rank's place among those that run one model, and how work is divided between them."""

from dataclasses import dataclass

from hotloop.core.sizes import ceil_div

MAX_RANKS = 32


def partition(total: int, index: int, count: int, unit: int = 1) -> range:
    """Divides `total` into `count` runs of whole units, as evenly as it can, and returns the run at `index`.

    Some runs may be empty, but none is longer than the first.
    """
    units = ceil_div(total, unit)
    return range(*(min(total, ceil_div(units * n, count) * unit) for n in (index, index + 1)))


@dataclass(frozen=True)
class Rank:
    """One process's place in a parallel layout.

    Ranks with the same `tensor_index` have the same heads. Those with the same `context_index` keep the same tokens'
    KV.
    """

    number: int = 0
    tensor_ranks: int = 1
    context_ranks: int = 1
    expert_parallel: bool = False

    @property
    def count(self) -> int:
        return self.tensor_ranks * self.context_ranks

    @property
    def tensor_index(self) -> int:
        return self.number // self.context_ranks

    @property
    def context_index(self) -> int:
        return self.number % self.context_ranks


ALONE = Rank()
