"""Blocks of KV, and the pool that hands out one tier's pages to them."""

from collections import OrderedDict
from enum import IntEnum
from typing import NamedTuple

from hotloop.kv.expiry import has_expired

ABSENT = -1


class Tier(IntEnum):
    """The fast tier is the device's memory. The slow one is a disk, or for a GPU the host's memory."""

    FAST = 0
    SLOW = 1


class Block:
    """A page of KV or a recurrent state, in either tier or in both. With a hash it is full, and never changes."""

    __slots__ = ("block_index", "has_hash", "is_cold", "is_passing", "pages", "ref_count", "secret", "tag", "used")

    def __init__(self, block_index: int = 0, tag: bytes = b"", secret: bytes = b"") -> None:
        self.block_index, self.has_hash = block_index, bool(tag)
        self.tag = tag  # The index and the slow tier file it under this name.
        # This is its hash, or random bytes if it has none. A block from a file learns it when a sequence finds it.
        self.secret = secret
        self.used = 0  # This is the time of its last use, or 0 while only the slow tier knows that.
        self.pages = [ABSENT, ABSENT]  # These two lists are indexed by tier.
        self.ref_count = [0, 0]
        self.is_cold = False  # Few resume in the middle of a windowed text, so a block there displaces no other.
        self.is_passing = False  # Such a snapshot gives way to its sequence's next, unless another has used it.

    @property
    def writable(self) -> bool:
        return not self.has_hash and sum(self.ref_count) == 1

    @property
    def is_expired(self) -> bool:
        return bool(self.used) and has_expired(self.used)


class Usage(NamedTuple):
    """How a tier's blocks are used. The first three counts add up to the last."""

    free: int
    cached: int
    held: int
    total: int


class BlockPool:
    """One tier's pages. A block with no references stays cached if it has a hash, and else gives its page back."""

    def __init__(self, tier: Tier, capacity: int) -> None:
        self.tier, self.capacity = tier, capacity
        self.held = 0
        self.cached: OrderedDict[Block, None] = OrderedDict()  # The next to be evicted comes first.
        self._returned: list[int] = []  # These are used before fresh pages, whose memory has not been touched yet.
        self._fresh = 0

    @property
    def free(self) -> int:
        return self.capacity - self._fresh + len(self._returned)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def usage(self) -> Usage:
        return Usage(self.free, len(self.cached), self.held, self.capacity)

    def restore(self, blocks: list[Block]) -> None:
        """Fills an empty pool with cached blocks that know their pages."""
        taken = {block.pages[self.tier] for block in blocks}
        self.cached = OrderedDict.fromkeys(blocks)
        self._fresh = max(taken, default=-1) + 1
        self._returned = [page for page in reversed(range(self._fresh)) if page not in taken]

    def place(self, block: Block) -> None:
        """Gives the block a free page, and its first reference."""
        if self._returned:
            block.pages[self.tier] = self._returned.pop()
        else:
            block.pages[self.tier] = self._fresh
            self._fresh += 1
        self.hold(block)

    def hold(self, block: Block) -> None:
        if not block.ref_count[self.tier]:
            self.cached.pop(block, None)
            self.held += 1
        block.ref_count[self.tier] += 1

    def release(self, block: Block) -> None:
        block.ref_count[self.tier] -= 1
        if not block.ref_count[self.tier]:
            self.held -= 1
            if block.has_hash:
                self.cached[block] = None
                if block.is_cold:
                    self.cached.move_to_end(block, last=False)
            else:
                self.drop(block)

    def drop(self, block: Block) -> None:
        """Frees the page of a block that nobody holds."""
        self.cached.pop(block, None)
        self._returned.append(block.pages[self.tier])
        block.pages[self.tier] = ABSENT
