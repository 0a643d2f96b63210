"""A lowered model: kernel calls over named memory. It needs no device, so it can be compiled for any target."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from hotloop.core.batch import ADJUSTMENT_WORDS, Capacity, SampleField, SequenceField
from hotloop.core.sizes import round_up
from hotloop.graph.ops import Parameter
from hotloop.lang.tracer import Kernel

ALIGNMENT = 128


@dataclass(frozen=True, eq=False)
class Region:
    """Bytes of the arena. Unless it is `lasting`, others reuse them before its first call and after its last."""

    size: int
    lasting: bool = False
    contents: bytes = b""  # written once, at the start


@dataclass(frozen=True)
class State:
    """A layer's KV, which starts at this offset in every page."""

    offset: int


@dataclass(frozen=True)
class Count:
    """The int32 at that word of a region, which never exceeds `capacity`."""

    region: Region
    word: int
    capacity: int


@dataclass(frozen=True)
class Mixture:
    """Of a call that serves those experts which were chosen by `least` to `most` of these rows."""

    rows: Count
    experts: int
    chosen: int
    least: int
    most: int

    def expected(self, rows: int) -> tuple[float, float]:
        """How many experts and slots it serves in a step of that many rows, if all experts are equally likely."""
        chance = self.chosen / self.experts

        def beyond(size: int) -> tuple[float, float]:
            if size >= rows:
                return 0, 0
            odds = [math.comb(rows, n) * chance**n * (1 - chance) ** (rows - n) for n in range(size + 1)]
            return max(0, 1 - sum(odds)), max(0, rows * chance - sum(n * own for n, own in enumerate(odds)))

        (experts, slots), (more_experts, more_slots) = beyond(self.least - 1), beyond(self.most)
        return (experts - more_experts) * self.experts, (slots - more_slots) * self.experts


Source: TypeAlias = Region | Parameter | State | int


@dataclass(frozen=True)
class Step:
    """A call whose arguments are not yet addresses. See `Call` and `Rows` for the fields."""

    label: str
    kernel: Kernel
    arguments: Mapping[str, Source]
    count: Count
    tasks: int = 1
    block: int = 1
    least: int = 1
    most: int = 2**31 - 1
    reads_masks: bool = False
    operation: str = ""  # its key in the tuning table, if it has a tiling
    mixture: Mixture | None = None


class Header:
    """The regions through which the host and the plan talk."""

    def __init__(self, capacity: Capacity) -> None:
        def words(count: int) -> Region:
            return Region(4 * count, lasting=True)

        self.counts = words(3)
        self.token_count = Count(self.counts, 0, capacity.tokens)
        self.sequence_count = Count(self.counts, 1, capacity.sequences)
        self.sample_count = Count(self.counts, 2, capacity.samples)
        self.tokens = words(capacity.tokens)
        self.sequences = words(capacity.sequences * len(SequenceField))
        self.pages = words(capacity.table_entries)
        self.samples = words(capacity.samples * len(SampleField))
        self.adjustments = words(capacity.adjustments * ADJUSTMENT_WORDS)
        self.masks = words(capacity.samples * capacity.mask_words)
        self.results = words(capacity.samples * capacity.result_words)

    def regions(self) -> list[Region]:
        return [value for value in vars(self).values() if isinstance(value, Region)]


@dataclass
class Program:
    capacity: Capacity
    header: Header
    page_bytes: int
    logits: Region
    steps: list[Step]

    def layout(self) -> tuple[dict[Region, int], int]:
        """Each region's offset, and the arena's size. A region takes the first gap among those alive with it."""
        end = len(self.steps)
        lives = dict.fromkeys(self.header.regions(), (0, end))
        for index, step in enumerate(self.steps):
            for source in (*step.arguments.values(), step.count.region):
                if isinstance(source, Region):
                    lives[source] = (0, end) if source.lasting else (lives.get(source, (index,))[0], index)

        offsets: dict[Region, int] = {}
        alive: list[Region] = []
        # Small regions first, so that a step of one token touches few pages.
        for region in sorted(lives, key=lambda region: (lives[region][0], region.size)):
            alive = sorted((other for other in alive if lives[other][1] >= lives[region][0]), key=offsets.__getitem__)
            offset = 0
            for other in alive:
                if offset + region.size <= offsets[other]:
                    break
                offset = round_up(offsets[other] + other.size, ALIGNMENT)
            offsets[region] = offset
            alive.append(region)
        return offsets, max(offset + region.size for region, offset in offsets.items())
