"""A block of KV, and the pool of one tier's pages."""

from collections import OrderedDict
from enum import IntEnum
from typing import NamedTuple

from hotloop.kv.expiry import has_expired

ABSENT = -1


class Tier(IntEnum):
    FAST = 0
    SLOW = 1


class Block:
    """A page of KV or a recurrent state, in either tier or in both. With an identity it is full, and never changes."""

    __slots__ = ("block_index", "has_hash", "is_cold", "is_passing", "pages", "ref_count", "secret", "tag", "used")

    def __init__(self, block_index: int = 0, tag: bytes = b"", secret: bytes = b"") -> None:
        self.block_index, self.has_hash = block_index, bool(tag)
        self.tag = tag  # what the index and the slow tier file it under
        # Its identity, or random bytes if it has none. A block restored from a file learns it when a lease finds it.
        self.secret = secret
        self.used = 0  # the time of its last use, or 0 while only the slow tier knows that
        self.pages = [ABSENT, ABSENT]  # by tier
        self.ref_count = [0, 0]
        self.is_cold = False  # in the midst of a windowed text, where few resume: it may displace no other
        self.is_passing = False  # a snapshot that its maker will drop for a later one, unless another has asked for it

    @property
    def writable(self) -> bool:
        return not self.has_hash and sum(self.ref_count) == 1

    @property
    def is_expired(self) -> bool:
        return bool(self.used) and has_expired(self.used)


class Usage(NamedTuple):
    """In blocks. The first three add up to the last."""

    free: int
    cached: int
    held: int
    total: int


class BlockPool:
    """A block that nobody holds stays cached if it has an identity. Any other gives its page back."""

    def __init__(self, tier: Tier, capacity: int) -> None:
        self.tier, self.capacity = tier, capacity
        self.held = 0
        self.cached: OrderedDict[Block, None] = OrderedDict()  # the next to be evicted comes first
        self._returned: list[int] = []  # used before fresh pages, whose memory has not been touched yet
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
        """Gives the block a free page, and its first holder."""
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
