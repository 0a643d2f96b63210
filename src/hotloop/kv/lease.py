"""A sequence as the allocator sees it."""

import hashlib
from array import array
from collections.abc import Iterable

from hotloop.core.batch import PAGE_TOKENS
from hotloop.kv.blocks import Block, Tier


class BlockTable:
    """One group's blocks, and their fast pages in the form that a `Batch` takes."""

    __slots__ = ("blocks", "pages")

    def __init__(self, blocks: Iterable[Block] = ()) -> None:
        self.blocks = list(blocks)
        self.pages = array("i", [block.pages[Tier.FAST] for block in self.blocks])

    def put(self, depth: int, block: Block) -> None:
        """Replaces a block, or adds the next."""
        self.blocks[depth : depth + 1] = [block]
        self.pages[depth : depth + 1] = array("i", [block.pages[Tier.FAST]])


class Lease:
    """Its owner appends to `tokens`, and never changes one. Only the allocator changes the rest."""

    __slots__ = (
        "_identities",
        "_root",
        "admissions",
        "computed",
        "found",
        "reserved",
        "salt",
        "tables",
        "tier",
        "tokens",
    )

    def __init__(self, tokens: "array[int]", root: bytes, salt: bytes) -> None:
        self.tokens, self._root, self.salt = tokens, root, salt
        self.tier: Tier | None = None  # where it holds its blocks, if it has any
        self.tables: list[BlockTable] = []  # by group
        self.computed = 0  # tokens that have their KV
        self.reserved = 0  # slots from `computed` up to here are its own to write, whether or not they have tokens yet
        self.admissions = 0  # other than after a swap
        self.found = 0, 0  # tokens that its admission found cached, by tier
        self._identities: list[bytes] = []

    def identity(self, depth: int) -> bytes:
        """Of a block whose tokens are all known."""
        known = self._identities
        while len(known) <= depth:
            tokens = self.tokens[len(known) * PAGE_TOKENS : (len(known) + 1) * PAGE_TOKENS]
            if len(tokens) < PAGE_TOKENS:
                raise ValueError(f"block {depth} is not full, so it has no identity")
            known.append(hashlib.sha256((known[-1] if known else self._root) + tokens.tobytes() + self.salt).digest())
        return known[depth]
