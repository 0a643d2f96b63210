"""Gives sequences their blocks: from the prefix cache, from a parent, from the slow tier, or new.

A call that lacks room says so, and one that is misused raises `ValueError`. Neither changes anything.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain

from hotloop.core.batch import PAGE_TOKENS, PART_PAGES
from hotloop.core.sizes import ceil_div
from hotloop.kv.blocks import ABSENT, Block, Tier, Usage
from hotloop.kv.lease import BlockTable, Lease
from hotloop.kv.tiers import FAST, SLOW, Tiers
from hotloop.kv.transfers import Load, Owner, Transfer


class Admission(Enum):
    NOW = auto()
    LATER = auto()
    NEVER = auto()


@dataclass(frozen=True)
class Layout:
    fast: tuple[int, ...]  # pages on each rank, by group of layers
    slow: tuple[int, ...]
    ranks: int = 1
    stripe: int = PART_PAGES  # a sequence's blocks are dealt to the ranks this many at a time


@dataclass
class Hits:
    """In tokens, over each lease's first admission: after a preemption it would only find its own blocks."""

    asked: int = 0
    fast: int = 0
    slow: int = 0

    def add(self, lease: Lease, times: int) -> None:
        self.asked += times * len(lease.tokens)
        self.fast += times * lease.found[FAST]
        self.slow += times * lease.found[SLOW]

    def rate(self, tier: Tier) -> float:
        return (self.fast, self.slow)[tier] / max(self.asked, 1)


class Allocator:
    def __init__(self, layout: Layout, root: bytes | None) -> None:
        """`root` covers all but tokens and salt that decides a block's bytes. Without one, nothing is cached."""
        self.layout, self._root, self.caching = layout, root or b"", root is not None
        self.hits = Hits()
        self._transfers: list[Transfer] = []
        self._start_empty()

    def _start_empty(self) -> None:
        self.tiers = [
            [Tiers(Owner(group, rank), *sizes, self._transfers) for rank in range(self.layout.ranks)]
            for group, sizes in enumerate(zip(self.layout.fast, self.layout.slow, strict=True))
        ]

    def lease(self, tokens: "array[int]", salt: bytes = b"") -> Lease:
        return Lease(tokens, self._root, salt)

    def lookup(self, lease: Lease, limit: int | None = None) -> int:
        """How many leading tokens are cached for every group, in either tier. The last token is never among them."""
        return self._lookup(lease, limit)[0]

    def first_miss(self, lease: Lease, limit: int | None = None) -> bytes | None:
        """The identity of the block that would lengthen a new lease's hit, if one would."""
        found = self.lookup(lease, limit)
        useful = found < _most_cached(lease, limit) and found + PAGE_TOKENS <= len(lease.tokens)
        return lease.identity(found // PAGE_TOKENS) if useful and lease.tier is None else None

    def coming(self, lease: Lease) -> list[bytes]:
        """The identities that will be cached once the tokens that it has now are computed."""
        depths = range(lease.computed // PAGE_TOKENS, len(lease.tokens) // PAGE_TOKENS)
        return [lease.identity(depth) for depth in depths] if self.caching else []

    def _lookup(self, lease: Lease, limit: int | None) -> tuple[int, list[list[Block]]]:
        most = _most_cached(lease, limit)
        depths = min(ceil_div(most, PAGE_TOKENS), len(lease.tokens) // PAGE_TOKENS) if self.caching else 0
        found: list[list[Block]] = [[] for _ in self.tiers]
        for group, blocks in enumerate(found):
            for depth in range(depths):
                if not (block := self._home(group, depth).find(lease.identity(depth), depth)):
                    depths = depth
                    break
                blocks.append(block)
        return min(most, depths * PAGE_TOKENS), [blocks[:depths] for blocks in found]

    def admit(self, lease: Lease, limit: int | None = None, spare: int = 0) -> Admission:
        """Brings a new or swapped lease to the fast tier, with a slot for each of its tokens.

        A new one takes up to `limit` tokens from the cache. Each pool that it draws on must keep `spare` pages.
        """
        _require(lease.tier is not FAST, "it is already admitted")
        swapped = lease.tier is SLOW
        computed, found = (lease.computed, [t.blocks for t in lease.tables]) if swapped else self._lookup(lease, limit)
        answer = self._judge(found, computed, len(lease.tokens), spare)
        if answer is not Admission.NOW:
            # Resuming inside a cached block takes a page for its copy, which resuming before it does not.
            within = computed % PAGE_TOKENS and not swapped
            return self.admit(lease, computed - computed % PAGE_TOKENS, spare) if within else answer

        depths = enumerate(zip(*found, strict=True))
        loaded = [depth for depth, blocks in depths if any(block.pages[FAST] == ABSENT for block in blocks)]
        for home, blocks in self._by_home(found).items():
            home.hold_fast(blocks)
        if swapped:
            self._let_go(lease)
            lease.found = 0, 0
        else:
            slow = sum(min(PAGE_TOKENS, computed - depth * PAGE_TOKENS) for depth in loaded)
            lease.found = computed - slow, slow
            lease.admissions += 1
            self.hits.add(lease, lease.admissions == 1)
        lease.tier, lease.tables = FAST, [BlockTable(blocks) for blocks in found]
        lease.computed = lease.reserved = computed
        self.reserve(lease, len(lease.tokens) - computed)
        return answer

    def _judge(self, found: list[list[Block]], computed: int, end: int, spare: int) -> Admission:
        needed = self._growth(found, computed, end)
        total = needed.copy()
        for home, blocks in self._by_home(found).items():
            total[home] += len(blocks)
            needed[home] += sum(not block.holders[FAST] for block in blocks)
        if any(count > home.fast.capacity for home, count in total.items()):
            return Admission.NEVER
        return Admission.NOW if _fits(needed, FAST, spare) else Admission.LATER

    def _growth(self, tables: list[list[Block]], start: int, end: int) -> Counter[Tiers]:
        """The pages that it takes to write those slots."""
        needed: Counter[Tiers] = Counter()
        for group, blocks in enumerate(tables):
            for depth in _depths(start, end):
                needed[self._home(group, depth)] += depth >= len(blocks) or not blocks[depth].writable
        return needed

    def reserve(self, lease: Lease, count: int) -> bool:
        """Makes the `count` slots after its computed tokens its own to write. A shared tail is copied."""
        _require(lease.tier is FAST, "it is not in the fast tier")
        start, end = lease.reserved, lease.computed + count
        if not _fits(self._growth([table.blocks for table in lease.tables], start, end), FAST):
            return False
        for group, table in enumerate(lease.tables):
            depths = _depths(start, end)
            for depth in range(len(table.blocks), depths.stop):
                table.put(depth, self._home(group, depth).new_block(depth))
            # Last, so that a block whose load is yet to fail cannot be evicted, and demoted as if it were good.
            if depths and not (tail := table.blocks[depths.start]).writable:
                table.put(depths.start, self._home(group, depths.start).unshare(tail))
        lease.reserved = max(start, end)
        return True

    def commit(self, lease: Lease, count: int) -> None:
        """Records that the next `count` reserved slots now hold the KV of their tokens."""
        start = lease.computed
        end = start + count
        if not start <= end <= lease.reserved or end > len(lease.tokens):
            raise ValueError("cannot commit slots that are not reserved, or that have no tokens")
        lease.computed = end
        if start // PAGE_TOKENS != end // PAGE_TOKENS and self.caching:
            for group, table in enumerate(lease.tables):
                for depth in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
                    table.put(depth, self._home(group, depth).identify(table.blocks[depth], lease.identity(depth)))

    def roll_back(self, lease: Lease) -> None:
        """Gives up the slots that are reserved and not computed."""
        kept = ceil_div(lease.computed, PAGE_TOKENS)
        for group, table in enumerate(lease.tables):
            for depth in reversed(range(kept, len(table.blocks))):
                self._home(group, depth).fast.release(table.blocks[depth])
            del table.blocks[kept:], table.pages[kept:]
        lease.reserved = lease.computed

    def fork(self, parent: Lease, child: Lease, length: int) -> None:
        """The child shares the blocks of the parent's first `length` tokens, which must be its own first tokens too."""
        _require(
            parent.tier is FAST and parent.reserved == parent.computed, "the parent is absent or has reserved slots"
        )
        _require(child.tier is None and 0 <= length <= parent.computed, "the child has blocks, or asks for too many")
        _require((child.tokens[:length], child.salt) == (parent.tokens[:length], parent.salt), "their tokens differ")
        shared = [table.blocks[: ceil_div(length, PAGE_TOKENS)] for table in parent.tables]
        for home, blocks in self._by_home(shared).items():
            home.hold_fast(blocks)
        child.tier, child.tables = FAST, [BlockTable(blocks) for blocks in shared]
        child.computed = child.reserved = length

    def swap_cost(self, lease: Lease) -> int:
        """How many blocks a swap would move, to whichever tier the lease is not in."""
        other = FAST if lease.tier is SLOW else SLOW
        return sum(block.pages[other] == ABSENT for block in chain(*_computed_blocks(lease)))

    def swap_out(self, lease: Lease) -> bool:
        """Moves its computed blocks to the slow tier, all or none. `admit` brings them back."""
        _require(lease.tier is FAST, "it is not in the fast tier")
        moving = self._by_home(_computed_blocks(lease))
        if not _fits({home: sum(not block.holders[SLOW] for block in own) for home, own in moving.items()}, SLOW):
            return False
        self.roll_back(lease)
        for home, blocks in moving.items():
            home.hold_slow(blocks)
        self._let_go(lease)
        lease.tier = SLOW
        return True

    def save(self, lease: Lease) -> None:
        """Has its full blocks cached in the slow tier too, so that neither an eviction nor a stop need store them."""
        if self.caching and any(self.layout.slow):
            for home, blocks in self._by_home(table.blocks for table in lease.tables).items():
                home.save(blocks)

    def save_cached(self) -> None:
        """The same for the blocks that nobody holds, the most recently used first."""
        for home in chain(*self.tiers):
            home.save(reversed(home.fast.cached))

    def release(self, lease: Lease) -> None:
        """Its full blocks stay cached. It may be admitted again."""
        self.save(lease)
        self._let_go(lease)
        lease.tier, lease.tables = None, []
        lease.computed = lease.reserved = 0

    def fail(self, lease: Lease, loads: Iterable[Load]) -> None:
        """Undoes the latest admission, because these of its loads failed. No other call may come between."""
        for load in loads:
            self.tiers[load.owner.group][load.owner.rank].forget(load.tag)
        if any(lease.found):
            self.hits.add(lease, -(lease.admissions == 1))
            lease.admissions -= 1
        self.release(lease)

    def reset(self) -> bool:
        """Forgets every block, unless some are held."""
        if any(pool.held for home in chain(*self.tiers) for pool in home.pools):
            return False
        self._transfers.clear()
        self._start_empty()
        return True

    def take_transfers(self) -> Sequence[Transfer]:
        if not self._transfers:
            return ()
        taken = self._transfers.copy()
        self._transfers.clear()
        return taken

    def usage(self, tier: Tier, rank: int | None = None, group: int = 0) -> Usage:
        """Of one rank, or of all together."""
        homes = self.tiers[group] if rank is None else [self.tiers[group][rank]]
        return Usage(*map(sum, zip(*(home.pools[tier].usage() for home in homes), strict=True)))

    def common_prefix(self, leases: Sequence[Lease]) -> int:
        """How many computed tokens, in whole blocks, all of them read from the very same pages."""
        depths = min((lease.computed // PAGE_TOKENS if lease.tier is FAST else 0 for lease in leases), default=0)
        for depth in range(depths):
            if len({tuple(table.pages[depth] for table in lease.tables) for lease in leases}) > 1:
                return depth * PAGE_TOKENS
        return depths * PAGE_TOKENS

    def _home(self, group: int, depth: int) -> Tiers:
        return self.tiers[group][depth // self.layout.stripe % self.layout.ranks]

    def _by_home(self, tables: Iterable[list[Block]]) -> dict[Tiers, list[Block]]:
        homes: dict[Tiers, list[Block]] = {}
        for group, blocks in enumerate(tables):
            for start in range(0, len(blocks), self.layout.stripe):
                homes.setdefault(self._home(group, start), []).extend(blocks[start : start + self.layout.stripe])
        return homes

    def _let_go(self, lease: Lease) -> None:
        """Deepest first, so that a block is never evicted before those that follow it."""
        if lease.tier is not None:
            for home, blocks in self._by_home(table.blocks for table in lease.tables).items():
                for block in reversed(blocks):
                    home.pools[lease.tier].release(block)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"cannot do that to this lease: {fault}")


def _most_cached(lease: Lease, limit: int | None) -> int:
    return max(0, len(lease.tokens) - 1 if limit is None else min(limit, len(lease.tokens) - 1))


def _depths(start: int, end: int) -> range:
    """Of the blocks that hold those slots."""
    return range(start // PAGE_TOKENS, ceil_div(end, PAGE_TOKENS)) if end > start else range(0)


def _computed_blocks(lease: Lease) -> Iterator[list[Block]]:
    return (table.blocks[: ceil_div(lease.computed, PAGE_TOKENS)] for table in lease.tables)


def _fits(needed: Mapping[Tiers, int], tier: Tier, spare: int = 0) -> bool:
    return all(count + spare <= home.pools[tier].available for home, count in needed.items() if count)
