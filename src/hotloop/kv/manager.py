"""Gives sequences their blocks: from the prefix cache, from a parent, from the slow tier, or new.

A call that lacks room says so, and one that is misused raises `ValueError`. Neither changes anything.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain

from hotloop.abi.batch import PAGE_TOKENS, SPLIT_PAGES, KVCacheSpec
from hotloop.core.sizes import ceil_div, round_up
from hotloop.kv.block_pool import ABSENT, Block, Tier, Usage
from hotloop.kv.block_table import BlockTable, SequenceBlocks
from hotloop.kv.recurrent import PERIOD, States, lasting_boundaries, slots_needed
from hotloop.kv.tags import tenant_mark
from hotloop.kv.tiers import FAST, SLOW, Tiers
from hotloop.kv.transfers import Copy, Load, Owner, Transfer


class Admission(Enum):
    NOW = auto()
    LATER = auto()
    NEVER = auto()


@dataclass(frozen=True)
class Layout:
    fast: tuple[int, ...]  # pages on each rank, by group of layers
    slow: tuple[int, ...]
    ranks: int = 1
    stripe: int = SPLIT_PAGES  # a sequence's blocks are dealt to the ranks this many at a time
    groups: tuple[KVCacheSpec, ...] = ()  # By default all keep full KV. A recurrent one comes last, and has one pool.
    chunk: int = 2**31  # the most tokens in a step, which is as far as anything but full KV is reserved


@dataclass
class Hits:
    """In tokens, over each lease's first admission: after a preemption it would only find its own blocks."""

    asked: int = 0
    fast: int = 0
    slow: int = 0

    def add(self, seq_blocks: SequenceBlocks, times: int) -> None:
        self.asked += times * len(seq_blocks.tokens)
        self.fast += times * seq_blocks.num_cached_tokens[FAST]
        self.slow += times * seq_blocks.num_cached_tokens[SLOW]

    def rate(self, tier: Tier) -> float:
        return (self.fast, self.slow)[tier] / max(self.asked, 1)


class KVCacheManager:
    def __init__(self, layout: Layout, root: bytes | None) -> None:
        """`root` covers all but the tokens that decides a block's bytes. Without one, nothing is cached."""
        self.layout, self._root, self.caching = layout, root or b"", root is not None
        self.groups = layout.groups or (KVCacheSpec(),) * len(layout.fast)
        self.keeps_all = all(group.is_full for group in self.groups)
        self._recurs = self.groups[-1].recurrent
        self._paged = self.groups[: len(self.groups) - self._recurs]
        self.hits = Hits()
        self._admitted: set[SequenceBlocks] = set()  # those that hold blocks, in either tier
        self._transfers: list[Transfer] = []
        self.tiers = [
            [
                Tiers(Owner(group, rank), *sizes, self._transfers)
                for rank in range(1 if self.groups[group].recurrent else self.layout.ranks)
            ]
            for group, sizes in enumerate(zip(self.layout.fast, self.layout.slow, strict=True))
        ]

    def new_sequence(self, tokens: "array[int]", salt: bytes = b"", tenant: bytes = b"") -> SequenceBlocks:
        """Leases share blocks and snapshots only if they have the same tenant and the same salt."""
        return SequenceBlocks(tokens, self._root, salt, tenant)

    def lookup(self, seq_blocks: SequenceBlocks, limit: int | None = None) -> int:
        """How many leading tokens every group can resume after, from either tier. That is never all of them."""
        return self._lookup(seq_blocks, limit)[0]

    def misses(self, seq_blocks: SequenceBlocks, limit: int | None = None) -> list[bytes]:
        """The identities of the blocks that would lengthen a new lease's hit."""
        if seq_blocks.tier is not None:
            return []
        found, _, matched = self._lookup(seq_blocks, limit)
        ends = [matched] if found + PAGE_TOKENS <= matched else []
        first = matched if any(group.is_full for group in self.groups) else found
        if first < _most_cached(seq_blocks, limit) and first + PAGE_TOKENS <= len(seq_blocks.tokens):
            ends.append(first + PAGE_TOKENS)
        return [seq_blocks.block_hash(end // PAGE_TOKENS - 1) for end in ends]

    def coming(self, seq_blocks: SequenceBlocks) -> list[bytes]:
        """The identities that will be cached once the tokens that it has now are computed."""
        depths = range(seq_blocks.num_computed_tokens // PAGE_TOKENS, len(seq_blocks.tokens) // PAGE_TOKENS)
        return [seq_blocks.block_hash(block_index) for block_index in depths] if self.caching else []

    def _lookup(self, seq_blocks: SequenceBlocks, limit: int | None) -> tuple[int, list[list[Block]], int]:
        """The hit, each group's blocks for it, and how far the full KV alone would reach."""
        most = _most_cached(seq_blocks, limit)
        depths = min(ceil_div(most, PAGE_TOKENS), len(seq_blocks.tokens) // PAGE_TOKENS) if self.caching else 0
        found: list[dict[int, Block]] = [{} for _ in self.groups]

        def first_missing(group: int, wanted: Iterable[int]) -> int | None:
            for block_index in wanted:
                if not (block := self._home(group, block_index).find(seq_blocks, block_index)):
                    return block_index
                found[group][block_index] = block
            return None

        for number, group in enumerate(self.groups):
            if group.is_full and (missing := first_missing(number, range(depths))) is not None:
                depths = missing
        matched = min(most, depths * PAGE_TOKENS)
        position = matched - matched % PAGE_TOKENS * self._recurs
        others = [(number, group) for number, group in enumerate(self.groups) if not group.is_full]
        while gaps := [
            d for n, g in others if (d := first_missing(n, reversed(g.block_indices(position)))) is not None
        ]:
            position = min(gaps) * PAGE_TOKENS
        blocks = [
            [own[block_index] for block_index in group.block_indices(position)]
            for own, group in zip(found, self.groups, strict=True)
        ]
        return position, blocks, matched

    def admit(
        self, seq_blocks: SequenceBlocks, limit: int | None = None, spare: int = 0, num_lookahead_tokens: int = 0
    ) -> Admission:
        """Brings a new or swapped lease to the fast tier, and reserves slots for its tokens.

        A new one takes up to `limit` tokens from the cache. Each pool that it draws on must keep `spare` pages.
        """
        _require(seq_blocks.tier is not FAST, "it is already admitted")
        if swapped := seq_blocks.tier is SLOW:
            computed, found = seq_blocks.num_computed_tokens, [table.blocks for table in seq_blocks.tables]
        else:
            computed, found, matched = self._lookup(seq_blocks, limit)
            seq_blocks.junction = matched // PAGE_TOKENS * PAGE_TOKENS if self.groups[0].is_full else 0
        answer = self._judge(seq_blocks, found, computed, spare, num_lookahead_tokens)
        if answer is not Admission.NOW:
            # Resuming inside a cached block takes a page for its copy, which resuming before it does not.
            within = computed % PAGE_TOKENS and not swapped
            return (
                self.admit(seq_blocks, computed - computed % PAGE_TOKENS, spare, num_lookahead_tokens)
                if within
                else answer
            )

        loaded = {block.block_index for block in chain(*found) if block.pages[FAST] == ABSENT}
        for home, blocks in self._by_home(found).items():
            home.hold_fast(blocks)
        if swapped:
            self._let_go(seq_blocks)
            seq_blocks.num_cached_tokens = 0, 0
        else:
            slow = sum(min(PAGE_TOKENS, computed - block_index * PAGE_TOKENS) for block_index in loaded)
            seq_blocks.num_cached_tokens = computed - slow, slow
            seq_blocks.admissions += 1
            self.hits.add(seq_blocks, seq_blocks.admissions == 1)
        self._seat(seq_blocks, found, computed)
        self.reserve(seq_blocks, len(seq_blocks.tokens) - computed, num_lookahead_tokens)
        return answer

    def _seat(self, seq_blocks: SequenceBlocks, held: list[list[Block]], computed: int) -> None:
        seq_blocks.tier, seq_blocks.num_computed_tokens, seq_blocks.reserved = FAST, computed, computed
        self._admitted.add(seq_blocks)
        seq_blocks.tables = [
            BlockTable(own, g.block_indices(computed).start) for own, g in zip(held, self.groups, strict=True)
        ]
        if self._recurs:
            seq_blocks.states = States(seq_blocks, seq_blocks.tables[-1].blocks, self.tiers[-1][0], self.caching)

    def _judge(
        self, seq_blocks: SequenceBlocks, found: list[list[Block]], computed: int, spare: int, num_lookahead_tokens: int
    ) -> Admission:
        """There must be room for the most that its tokens will hold, even if they take it a step at a time."""
        end = self._reach(seq_blocks, computed, len(seq_blocks.tokens))
        peaks = [
            max(end, g.block_indices(computed).start * PAGE_TOKENS + (g.window or 2**31) + self.layout.chunk)
            for g in self._paged
        ]
        needed = self._growth(found, computed, computed, [min(peak, len(seq_blocks.tokens)) for peak in peaks])
        if self._recurs:
            needed[self.tiers[-1][0]] = slots_needed(
                seq_blocks, computed, end, num_lookahead_tokens, False, self.caching
            )
        total = needed.copy()
        for home, blocks in self._by_home(found).items():
            total[home] += len(blocks)
            needed[home] += sum(not block.ref_count[FAST] for block in blocks)
        if any(count > home.fast.capacity for home, count in total.items()):
            return Admission.NEVER
        return Admission.NOW if _fits(needed, FAST, spare) else Admission.LATER

    def _reach(self, seq_blocks: SequenceBlocks, computed: int, end: int) -> int:
        """How far slots are reserved, if they are wanted up to `end`."""
        step = max((computed + self.layout.chunk) // PAGE_TOKENS * PAGE_TOKENS, round_up(computed + 1, PAGE_TOKENS))
        return end if self.keeps_all or len(seq_blocks.tokens) <= max(step, seq_blocks.reserved) else min(end, step)

    def _growth(self, tables: list[list[Block]], computed: int, start: int, ends: Sequence[int]) -> Counter[Tiers]:
        """The pages that it takes to write the slots from `start` to each group's end."""
        needed: Counter[Tiers] = Counter()
        for number, (group, blocks, end) in enumerate(zip(self._paged, tables, ends, strict=False)):
            first = group.block_indices(computed).start
            for block_index in _depths(start, end):
                needed[self._home(number, block_index)] += (
                    block_index - first >= len(blocks) or not blocks[block_index - first].writable
                )
        return needed

    def reserve(self, seq_blocks: SequenceBlocks, count: int, num_lookahead_tokens: int = 0) -> bool:
        """Makes the `count` slots after its computed tokens its own to write, or a step's worth if not all KV is kept.

        A shared tail is copied. Recurrent layers get slots for the next step, with that many lookahead tokens.
        """
        _require(seq_blocks.tier is FAST, "it is not in the fast tier")
        start, end = (
            seq_blocks.reserved,
            max(
                seq_blocks.reserved,
                self._reach(seq_blocks, seq_blocks.num_computed_tokens, seq_blocks.num_computed_tokens + count),
            ),
        )
        needed = self._growth(
            [table.blocks for table in seq_blocks.tables],
            seq_blocks.num_computed_tokens,
            start,
            [end] * len(self._paged),
        )
        lacking = seq_blocks.states.lacking(end, num_lookahead_tokens) if seq_blocks.states else 0
        if not _fits(needed, FAST) or lacking > self.tiers[-1][0].fast.available:
            return False
        for group, table in enumerate(seq_blocks.tables[: len(self._paged)]):
            depths = _depths(start, end)
            for block_index in range(len(table.pages), depths.stop):
                table.put(block_index, self._home(group, block_index).new_block(block_index))
            # Last, so that a block whose load is yet to fail cannot be evicted, and demoted as if it were good.
            if depths and not (tail := table.blocks[depths.start - table.first]).writable:
                table.put(depths.start, self._home(group, depths.start).unshare(tail))
        if seq_blocks.states:
            seq_blocks.states.resize(lacking)
        seq_blocks.reserved = end
        return True

    def commit(self, seq_blocks: SequenceBlocks, count: int) -> None:
        """Records that the next `count` reserved slots now hold the KV of their tokens."""
        start = seq_blocks.num_computed_tokens
        end = start + count
        if not start <= end <= seq_blocks.reserved or end > len(seq_blocks.tokens):
            raise ValueError("cannot commit slots that are not reserved, or that have no tokens")
        if seq_blocks.states and count:
            _require(end in seq_blocks.states.written, "no step has kept the state there")
            seq_blocks.states.advance(end)
        seq_blocks.num_computed_tokens = end
        if start // PAGE_TOKENS != end // PAGE_TOKENS and self.caching:
            for group, table in enumerate(seq_blocks.tables[: len(self._paged)]):
                for block_index in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
                    block = table.blocks[block_index - table.first]
                    table.put(block_index, known := self._home(group, block_index).identify(block, seq_blocks))
                    known.is_cold = known is block and not _is_wanted(seq_blocks, self.groups[group], block_index)
        if not self.keeps_all:
            self._slide(seq_blocks)

    def _slide(self, seq_blocks: SequenceBlocks) -> None:
        """Blocks that have left a window stay cached, though most are cold."""
        for number, (group, table) in enumerate(zip(self._paged, seq_blocks.tables, strict=False)):
            if gone := group.block_indices(seq_blocks.num_computed_tokens).start - table.first:
                for block in table.blocks[:gone]:
                    (home := self._home(number, block.block_index)).save([block])
                    home.fast.release(block)
                    table.pages[block.block_index] = 0
                del table.blocks[:gone]
                table.first += gone

    def roll_back(self, seq_blocks: SequenceBlocks) -> None:
        """Gives up the slots that are reserved and not computed."""
        kept = ceil_div(seq_blocks.num_computed_tokens, PAGE_TOKENS)
        for group, table in enumerate(seq_blocks.tables[: len(self._paged)]):
            for block in reversed(table.blocks[kept - table.first :]):
                self._home(group, block.block_index).fast.release(block)
            del table.blocks[kept - table.first :], table.pages[kept:]
        if seq_blocks.states:
            seq_blocks.states.roll_back()
        seq_blocks.reserved = seq_blocks.num_computed_tokens

    def can_fork(self, parent: SequenceBlocks, length: int) -> bool:
        """A window or a state serves only from where it is."""
        return (
            parent.tier is FAST
            and 0 <= length <= parent.num_computed_tokens
            and (self.keeps_all or length == parent.num_computed_tokens)
        )

    def fork(self, parent: SequenceBlocks, child: SequenceBlocks, length: int) -> None:
        """The child shares the blocks of the parent's first `length` tokens, which must be its own first tokens too."""
        _require(self.can_fork(parent, length), "the parent is absent, or has no state at that length")
        _require(
            child.tier is None and parent.reserved == parent.num_computed_tokens,
            "the child has blocks, or the parent slots",
        )
        _require((child.tenant, child.salt) == (parent.tenant, parent.salt), "their tenants or salts differ")
        _require(child.tokens[:length] == parent.tokens[:length], "their tokens differ")
        shared = [table.within(length) for table in parent.tables]
        for home, blocks in self._by_home(shared).items():
            home.hold_fast(blocks)
        self._seat(child, shared, length)

    def swap_cost(self, seq_blocks: SequenceBlocks) -> int:
        """How many blocks a swap would move, to whichever tier the lease is not in."""
        other = FAST if seq_blocks.tier is SLOW else SLOW
        return sum(block.pages[other] == ABSENT for block in chain(*_computed_blocks(seq_blocks)))

    def swap_out(self, seq_blocks: SequenceBlocks) -> bool:
        """Moves its computed blocks to the slow tier, all or none. `admit` brings them back."""
        _require(seq_blocks.tier is FAST, "it is not in the fast tier")
        moving = self._by_home(_computed_blocks(seq_blocks))
        if not _fits({home: sum(not block.ref_count[SLOW] for block in own) for home, own in moving.items()}, SLOW):
            return False
        self.roll_back(seq_blocks)
        for home, blocks in moving.items():
            home.hold_slow(blocks)
        self._let_go(seq_blocks)
        seq_blocks.tier = SLOW
        return True

    def save(self, seq_blocks: SequenceBlocks) -> None:
        """Has its full blocks cached in the slow tier too, so that neither an eviction nor a stop need store them."""
        if self.caching and any(self.layout.slow):
            for home, blocks in self._by_home(table.blocks for table in seq_blocks.tables).items():
                home.save(blocks)

    def save_cached(self) -> None:
        """The same for the blocks that nobody holds, the most recently used first."""
        for home in chain(*self.tiers):
            home.save(reversed(home.fast.cached))

    def release(self, seq_blocks: SequenceBlocks) -> None:
        """Its full blocks stay cached. It may be admitted again."""
        for table in () if self.keeps_all else seq_blocks.tables:
            for block in table.blocks:
                block.is_cold = False
        self.save(seq_blocks)
        self._let_go(seq_blocks)
        seq_blocks.tier, seq_blocks.tables = None, []
        seq_blocks.num_computed_tokens = seq_blocks.reserved = 0
        self._admitted.discard(seq_blocks)

    def fail(self, seq_blocks: SequenceBlocks, loads: Iterable[Load]) -> None:
        """Undoes the latest admission, because these of its loads failed. No other call may come between."""
        for load in loads:
            self.tiers[load.owner.group][load.owner.rank].forget(load.tag)
        if any(seq_blocks.num_cached_tokens):
            self.hits.add(seq_blocks, -(seq_blocks.admissions == 1))
            seq_blocks.admissions -= 1
        self.release(seq_blocks)

    def reset(self, tenant: bytes | None = None) -> bool:
        """Forgets that tenant's blocks, or with None every block. It refuses while some of those are held."""
        if tenant is not None:
            return self._reset_tenant(tenant)
        if any(pool.held for home in chain(*self.tiers) for pool in home.pools):
            return False
        self._transfers.clear()
        for home in chain(*self.tiers):
            home.clear()
        return True

    def _reset_tenant(self, tenant: bytes) -> bool:
        if any(seq_blocks.tenant == tenant for seq_blocks in self._admitted):
            return False
        mark = tenant_mark(tenant)
        self._transfers[:] = [own for own in self._transfers if isinstance(own, Copy) or not own.tag.endswith(mark)]
        for home in chain(*self.tiers):
            home.forget_tenant(mark)
        return True

    def take_transfers(self) -> Sequence[Transfer]:
        if not self._transfers:
            return ()
        taken = self._transfers.copy()
        self._transfers.clear()
        return taken

    def usage(self, tier: Tier, rank: int | None = None, group: int | None = None) -> Usage:
        """Of one rank and group, or of all together."""
        groups = self.tiers if group is None else [self.tiers[group]]
        homes = [home for home in chain(*groups) if rank in (None, home.owner.rank)]
        return Usage(*map(sum, zip(*(home.pools[tier].usage() for home in homes), strict=True)))

    def fullness(self) -> float:
        """The largest share of any fast pool that is held."""
        return max(home.fast.held / home.fast.capacity for home in chain(*self.tiers))

    def common_prefix(self, all_seq_blocks: Sequence[SequenceBlocks]) -> int:
        """How many computed tokens, in whole blocks, all of them read from the very same pages."""
        depths = min(
            (
                seq_blocks.num_computed_tokens // PAGE_TOKENS if seq_blocks.tier is FAST else 0
                for seq_blocks in all_seq_blocks
            ),
            default=0,
        )
        for block_index in range(depths):
            if (
                len(
                    {
                        tuple(table.pages[block_index] for table in seq_blocks.tables[: len(self._paged)])
                        for seq_blocks in all_seq_blocks
                    }
                )
                > 1
            ):
                return block_index * PAGE_TOKENS
        return depths * PAGE_TOKENS

    def _home(self, group: int, block_index: int) -> Tiers:
        homes = self.tiers[group]
        return homes[block_index // self.layout.stripe % len(homes)]

    def _by_home(self, tables: Iterable[list[Block]]) -> dict[Tiers, list[Block]]:
        homes: dict[Tiers, list[Block]] = {}
        for group, blocks in enumerate(tables):
            if len(self.tiers[group]) == 1:
                homes[self.tiers[group][0]] = blocks
                continue
            for block in blocks:
                homes.setdefault(self._home(group, block.block_index), []).append(block)
        return homes

    def _let_go(self, seq_blocks: SequenceBlocks) -> None:
        """Deepest first, so that a block is never evicted before those that follow it."""
        if seq_blocks.states:
            seq_blocks.states.close()
            seq_blocks.states = None
        if seq_blocks.tier is not None:
            for home, blocks in self._by_home(table.blocks for table in seq_blocks.tables).items():
                for block in reversed(blocks):
                    home.pools[seq_blocks.tier].release(block)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"cannot do that to this lease: {fault}")


def _is_wanted(seq_blocks: SequenceBlocks, group: KVCacheSpec, block_index: int) -> bool:
    """Whether it takes that block to resume from where recurrent layers would have a snapshot."""
    if not group.window:
        return True
    stops = *lasting_boundaries(seq_blocks, round_up((block_index + 1) * PAGE_TOKENS, PERIOD)), seq_blocks.prompt - 1
    return any(block_index in group.block_indices(stop) for stop in stops)


def _most_cached(seq_blocks: SequenceBlocks, limit: int | None) -> int:
    return max(0, len(seq_blocks.tokens) - 1 if limit is None else min(limit, len(seq_blocks.tokens) - 1))


def _depths(start: int, end: int) -> range:
    """Of the blocks that hold those slots."""
    return range(start // PAGE_TOKENS, ceil_div(end, PAGE_TOKENS)) if end > start else range(0)


def _computed_blocks(seq_blocks: SequenceBlocks) -> Iterator[list[Block]]:
    return (table.within(seq_blocks.num_computed_tokens) for table in seq_blocks.tables)


def _fits(needed: Mapping[Tiers, int], tier: Tier, spare: int = 0) -> bool:
    return all(count + spare <= home.pools[tier].available for home, count in needed.items() if count)
