"""Keeps track of where each block is, and moves blocks between the fast and the slow tier."""

import os
from collections.abc import Iterable, Sequence

from hotloop.kv.block_pool import ABSENT, Block, BlockPool, Tier
from hotloop.kv.expiry import RESOLUTION_SECONDS, now
from hotloop.kv.hashes import TAG_BYTES, HashedTokens
from hotloop.kv.transfers import Copy, Load, Owner, Store, Touch, Transfer

FAST, SLOW = Tier


class Tiers:
    """The two pools of one group of layers on one rank. Callers check first that there is room, so nothing fails."""

    def __init__(self, owner: Owner, fast: int, slow: int, transfers: list[Transfer]) -> None:
        self.owner, self._transfers = owner, transfers
        self._sizes = fast, slow
        self.clear()

    def clear(self) -> None:
        self.fast, self.slow = self.pools = BlockPool(FAST, self._sizes[0]), BlockPool(SLOW, self._sizes[1])
        self._index: dict[bytes, Block] = {}  # by tag
        self._elsewhere: set[bytes] = set()

    def restore(self, slots: dict[bytes, int], elsewhere: Iterable[bytes] = ()) -> None:
        """Takes over a slow tier, least recently used first, and what other processes' slow tiers offer."""
        self._index = {tag: Block(tag=tag) for tag in slots}
        for tag, block in self._index.items():
            block.pages[SLOW] = slots[tag]
        self.slow.restore(list(self._index.values()))
        self._elsewhere = set(elsewhere)

    def find(self, seq: HashedTokens, block_index: int) -> Block | None:
        if block := self._unexpired(tag := seq.tag(block_index)):
            # A block that was restored from a file knows neither of these.
            block.block_index, block.secret = block_index, seq.block_hash(block_index)
            return block
        return Block(block_index, tag, seq.block_hash(block_index)) if tag in self._elsewhere else None

    def _unexpired(self, tag: bytes) -> Block | None:
        """Looks a tag up. A block that has gone unused for too long is forgotten instead."""
        block = self._index.get(tag)
        if block and block.is_expired and not any(block.ref_count):
            self.forget(tag)
            return None
        return block

    def _record_use(self, block: Block) -> None:
        if abs((time := now()) - block.used) >= RESOLUTION_SECONDS:
            block.used = time
            if block.has_hash and block.pages[SLOW] != ABSENT:
                self._transfers.append(Touch(self.owner, block.pages[SLOW], block.tag, time))

    def knows(self, block: Block) -> bool:
        return self._index.get(block.tag) is block

    def new_block(self, block_index: int) -> Block:
        self._place(block := Block(block_index), self.fast)
        return block

    def unshare(self, block: Block) -> Block:
        """Trades a reference to the block for one to a copy of it."""
        copy = self.new_block(block.block_index)
        self._transfers.append(Copy(self.owner, block.pages[FAST], copy.pages[FAST]))
        self.fast.release(block)
        return copy

    def identify(self, block: Block, seq: HashedTokens) -> Block:
        """Caches a block that has just filled. If an equal one is cached, that is used and returned instead."""
        tag = seq.tag(block.block_index)
        known = self._index[tag] = self._unexpired(tag) or block
        known.secret, known.is_passing = seq.block_hash(block.block_index), False
        self._record_use(known)
        if known is block:
            block.tag, block.has_hash = tag, True
        elif known.pages[FAST] == ABSENT:
            known.block_index, known.pages[FAST], known.ref_count[FAST] = block.block_index, block.pages[FAST], 1
        else:
            self.fast.hold(known)
            self.fast.release(block)
        return known

    def hold_fast(self, blocks: Sequence[Block]) -> None:
        """References the blocks in the fast tier, loading any that are absent.

        All are pinned first, or making room for one could evict another.
        """
        missing = [block for block in blocks if block.pages[FAST] == ABSENT]
        sources = [block for block in missing if block.pages[SLOW] != ABSENT]
        for block in blocks:
            block.is_passing = block.is_cold = False
            self._record_use(block)
            if block.pages[FAST] != ABSENT:
                self.fast.hold(block)
        for block in sources:
            self.slow.hold(block)
        for block in missing:
            self._place(block, self.fast)
            self._transfers.append(Load(self.owner, block.pages[SLOW], block.pages[FAST], block.tag, block.secret))
            if block.has_hash:
                self._index[block.tag] = block
        for block in reversed(sources):
            self.slow.release(block)

    def hold_slow(self, blocks: Sequence[Block]) -> None:
        """References the blocks in the slow tier, storing any that are absent."""
        missing = [block for block in blocks if block.pages[SLOW] == ABSENT]
        for block in blocks:
            if block.pages[SLOW] != ABSENT:
                self.slow.hold(block)
        for block in missing:
            self._place(block, self.slow)
            if not block.has_hash:
                block.tag, block.secret, block.used = os.urandom(TAG_BYTES), os.urandom(32), now()
            page, slot = block.pages
            block_index = block.block_index if block.has_hash else None
            self._transfers.append(Store(self.owner, page, slot, block.tag, block_index, block.secret, block.used))

    def save(self, blocks: Iterable[Block]) -> None:
        """Caches full blocks in the slow tier too. The first matter most, and will be evicted last."""
        room, free, kept = self.slow.available, self.slow.free, []
        for block in blocks:
            if not block.has_hash or block.is_expired:
                continue
            free -= block.pages[SLOW] == ABSENT
            if free >= 0 or not block.is_cold:
                room -= not block.ref_count[SLOW]
                if room < 0:
                    break
                kept.append(block)
        self.hold_slow(kept)
        for block in reversed(kept):
            self.slow.release(block)

    def unsave(self, tags: Iterable[bytes]) -> None:
        """Notes that storing these blocks failed. Those that are still in the fast tier can be saved again."""
        for tag in tags:
            block = self._index.get(tag)
            if block and block in self.slow.cached and block.pages[FAST] != ABSENT:
                self.slow.drop(block)

    def forget(self, tag: bytes) -> None:
        """Hides a block from all later lookups. Its pages are freed as soon as nobody holds them."""
        self._elsewhere.discard(tag)
        self._forget_own(tag)

    def fail(self, load: Load) -> None:
        """Forgets the copy that could not be loaded. If that was its own, another process's may still be whole."""
        if load.slot == ABSENT:
            self._elsewhere.discard(load.tag)
        self._forget_own(load.tag)

    def _forget_own(self, tag: bytes) -> None:
        if block := self._index.pop(tag, None):
            block.has_hash = False
            for pool in self.pools:
                if block in pool.cached:
                    pool.drop(block)

    def forget_tenant(self, mark: bytes) -> None:
        for tag in [tag for tag in (*self._index, *self._elsewhere) if tag.endswith(mark)]:
            self.forget(tag)

    def _place(self, block: Block, pool: BlockPool) -> None:
        if not pool.free:
            evicted = next(iter(pool.cached))
            if pool is self.fast and evicted.pages[SLOW] == ABSENT:
                self.save([evicted])
            pool.drop(evicted)
            if evicted.pages == [ABSENT, ABSENT]:
                del self._index[evicted.tag]
        pool.place(block)
