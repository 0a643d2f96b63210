"""A sequence as the allocator sees it."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hotloop.abi.batch import PAGE_TOKENS, Batch
from hotloop.kv.block_pool import Block, Tier
from hotloop.kv.tags import chain_start, make_tag, tenant_mark

if TYPE_CHECKING:
    from hotloop.kv.recurrent import States


class BlockTable:
    """One group's blocks from depth `first` on, and their fast pages in the form that a `Batch` takes."""

    __slots__ = ("blocks", "first", "pages")

    def __init__(self, blocks: Iterable[Block] = (), first: int = 0) -> None:
        self.blocks, self.first = list(blocks), first
        self.pages = array("i", [0] * first + [block.pages[Tier.FAST] for block in self.blocks])  # 0 is never read

    def put(self, block_index: int, block: Block) -> None:
        """Replaces a block, or adds the next."""
        self.blocks[block_index - self.first : block_index - self.first + 1] = [block]
        self.pages[block_index : block_index + 1] = array("i", [block.pages[Tier.FAST]])

    def within(self, length: int) -> list[Block]:
        """Those of the first so many tokens."""
        return [block for block in self.blocks if block.block_index * PAGE_TOKENS < length]


class SequenceBlocks:
    """Its owner appends to `tokens`, and never changes one. Only the allocator changes the rest."""

    __slots__ = (
        "_block_hashes",
        "_mark",
        "_start",
        "_tags",
        "admissions",
        "junction",
        "num_cached_tokens",
        "num_computed_tokens",
        "prompt",
        "reserved",
        "salt",
        "states",
        "tables",
        "tenant",
        "tier",
        "tokens",
    )

    def __init__(self, tokens: "array[int]", root: bytes, salt: bytes, tenant: bytes) -> None:
        self.tokens, self.salt, self.tenant = tokens, salt, tenant
        self._start, self._mark = chain_start(root, tenant, salt), tenant_mark(tenant)
        self.tier: Tier | None = None  # where it holds its blocks, if it has any
        self.tables: list[BlockTable] = []  # by group
        self.num_computed_tokens = 0  # tokens that have their KV
        self.reserved = 0  # slots from `computed` up to here are its own to write, whether or not they have tokens yet
        self.admissions = 0  # other than after a swap
        self.num_cached_tokens = 0, 0  # tokens that its admission found cached, by tier
        self.states: States | None = None  # while it is in the fast tier, if there are recurrent layers
        self.prompt = len(tokens)
        self.junction = 0  # where it left another text, if there was KV but no snapshot to resume from
        self._block_hashes: list[bytes] = []
        self._tags: list[bytes] = []

    def join(self, batch: Batch, tokens: "array[int]", position: int, num_lookahead_tokens: int = 0) -> int:
        """Adds those tokens to a step, and returns their first row. The last few may never be committed."""
        if not self.states:
            return batch.add_sequence(tokens, position, *[table.pages for table in self.tables])
        state, saves = self.states.route(position, position + len(tokens), num_lookahead_tokens)
        return batch.add_sequence(
            tokens, position, *[table.pages for table in self.tables[:-1]], state=state, saves=saves
        )

    def block_hash(self, block_index: int) -> bytes:
        """Returns the secret hash of a block whose tokens are all known. It must never be written to disk."""
        known = self._block_hashes
        while len(known) <= block_index:
            tokens = self.tokens[len(known) * PAGE_TOKENS : (len(known) + 1) * PAGE_TOKENS]
            if len(tokens) < PAGE_TOKENS:
                raise ValueError(f"block {block_index} is not full, so it has no identity")
            known.append(hashlib.sha256((known[-1] if known else self._start) + tokens.tobytes()).digest())
        return known[block_index]

    def tag(self, block_index: int) -> bytes:
        """Returns the public name of that block."""
        while len(self._tags) <= block_index:
            self._tags.append(make_tag(self.block_hash(len(self._tags)), self._mark))
        return self._tags[block_index]
