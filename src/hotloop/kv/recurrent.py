"""A lease's recurrent state: the slot that holds it, the slots that a step may write, and its snapshots.

A snapshot is a block with the identity of the KV block that ends where it was taken.
"""

from typing import TYPE_CHECKING

from hotloop.abi.batch import NO_STATE, PAGE_TOKENS
from hotloop.kv.block_pool import Block, Tier
from hotloop.kv.tiers import Tiers

if TYPE_CHECKING:
    from hotloop.kv.block_table import SequenceBlocks

PERIOD = 4096  # tokens between the snapshots along a text, for one that is changed in its middle


def lasting_boundaries(seq_blocks: "SequenceBlocks", end: int) -> set[int]:
    return {(seq_blocks.prompt - 1) // PAGE_TOKENS * PAGE_TOKENS, seq_blocks.junction, end // PERIOD * PERIOD}


def boundaries(seq_blocks: "SequenceBlocks", start: int, end: int) -> tuple[set[int], set[int]]:
    """Where snapshots are taken, after `start`: those that stay, and those that stay only if the answer ends first."""
    lasting = lasting_boundaries(seq_blocks, end)
    first = max(start + 1, seq_blocks.prompt, len(seq_blocks.tokens) - PAGE_TOKENS)
    passing = set(range(end // PAGE_TOKENS * PAGE_TOKENS, first - 1, -PAGE_TOKENS))
    return {position for position in lasting if start < position <= end}, passing - lasting


def slots_needed(
    seq_blocks: "SequenceBlocks", start: int, end: int, num_lookahead_tokens: int, in_place: bool, caching: bool
) -> int:
    """For a step that ends anywhere up to `end`."""
    end = min(end, len(seq_blocks.tokens) + num_lookahead_tokens)
    return num_lookahead_tokens + (not in_place) + (sum(map(len, boundaries(seq_blocks, start, end))) if caching else 0)


class States:
    """For a lease in the fast tier. `blocks` is that of its table, and holds the present state if there is one."""

    def __init__(self, seq_blocks: "SequenceBlocks", blocks: list[Block], home: Tiers, caching: bool) -> None:
        self._lease, self._blocks, self._home, self._caching = seq_blocks, blocks, home, caching
        self.spares: list[Block] = []
        self.written: dict[int, Block] = {}  # by position, for the steps that are not committed
        self._snapshots: dict[int, bool] = {}  # which of those are, and whether they stay
        self._latest: Block | None = None  # the answer's last snapshot so far

    def _is_own(self) -> bool:
        return bool(self._blocks) and self._blocks[0].writable

    def lacking(self, end: int, num_lookahead_tokens: int) -> int:
        """Slots, for the next step. Below 0, it has that many too many."""
        needed = slots_needed(
            self._lease, self._lease.num_computed_tokens, end, num_lookahead_tokens, self._is_own(), self._caching
        )
        return needed - len(self.spares) - sum(block not in self._blocks for block in self.written.values())

    def resize(self, change: int) -> None:
        """Whatever was written and not committed is given up."""
        self.spares += [block for block in self.written.values() if block not in self._blocks]
        self.written, self._snapshots = {}, {}
        self.spares += [self._home.new_block(0) for _ in range(change)]
        for _ in range(min(-change, len(self.spares))):
            self._home.fast.release(self.spares.pop())

    def roll_back(self) -> None:
        self.resize(-len(self.spares) - len(self.written))

    def route(self, start: int, end: int, num_lookahead_tokens: int) -> tuple[int, dict[int, int]]:
        """The slot that a step starts from, and those that it writes by position. Its last tokens may be undone.

        Unless all are, the present state is overwritten if nobody else needs it, so the step must then be committed.
        """
        source = self.written.get(start) or (self._blocks[0] if self._blocks else None)
        lasting, passing = boundaries(self._lease, start, end) if self._caching else (set(), set())
        certain, is_first = end - num_lookahead_tokens, start == self._lease.num_computed_tokens
        positions = lasting | passing | set(range(max(certain, start + 1), end + 1))
        in_place = is_first and certain > start and self._is_own()
        if is_first:
            self.resize(0)
        if len(positions) - in_place > len(self.spares) or not (is_first or start in self.written):
            raise ValueError("cannot do that to this lease: those states are not reserved, or their start is unknown")
        self.written |= {p: self._blocks[0] if in_place and p == certain else self.spares.pop() for p in positions}
        self._snapshots |= dict.fromkeys(passing, False) | dict.fromkeys(lasting, True)
        return source.pages[Tier.FAST] if source else NO_STATE, {p: self.written[p].pages[Tier.FAST] for p in positions}

    def advance(self, position: int) -> None:
        """To one that has been written."""
        home = self._home
        if self._blocks and self._blocks[0] not in self.written.values():
            home.fast.release(self._blocks[0])
        for passed in sorted(own for own in self.written if own <= position):
            block = self.written.pop(passed)
            block.block_index = (passed - 1) // PAGE_TOKENS
            if passed in self._snapshots:
                block = self._snapshot(block, self._snapshots.pop(passed))
            if passed < position:
                home.fast.release(block)
        self._blocks[:] = [block]

    def _snapshot(self, block: Block, stays: bool) -> Block:
        known = self._home.identify(block, self._lease)
        if stays:
            self._home.save([known])
        else:
            if self._latest and self._latest.is_passing and self._home.knows(self._latest):
                self._home.forget(self._latest.tag)
            self._latest, known.is_passing = known, known is block
        return known

    def close(self) -> None:
        """The latest snapshot may be the answer's last."""
        self.roll_back()
        if self._latest and self._home.knows(self._latest) and self._latest.pages[Tier.FAST] >= 0:
            self._home.save([self._latest])
