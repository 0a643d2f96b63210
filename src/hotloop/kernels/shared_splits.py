"""Links the work items that attend to the same pages, so that a prefix which sequences share is read only once."""

from dataclasses import dataclass

from hotloop.abi.batch import SPLIT_PAGES
from hotloop.kernels.attention_metadata import SPLIT_KEYS, WorkItem, record
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, i32, i64
from hotloop.lang.vectors import LANES, any_lane

_BUCKETS = 2048  # of a hash table by page. A collision loses only a chance to share.


@dataclass(frozen=True)
class ShareSplits:
    """Links items of one whole split of the same pages into chains of up to `item_tokens` tokens, in a single task.

    The first of each chain stays in the list, and the others move past its end. No layer with a window may use it.
    """

    item_tokens: int

    def trace(self, k: Tracer) -> None:
        items, count, pages = k.output("items", i32), k.output("count", i32, 1), k.input("pages", i32)
        linked, size = k.output("linked", i32), len(WorkItem)
        k.exit_if(k.rows == 1)
        # Each bucket has the first item of a chain that may grow, and that chain's tokens.
        firsts, lengths = k.workspace(i32, _BUCKETS), k.workspace(i32, _BUCKETS)
        with k.range(0, _BUCKETS, LANES) as start:
            (lengths + start).store(k.constant(i32[LANES], self.item_tokens))

        def pages_of(item: Pointer) -> Value:
            return (pages + (item[WorkItem.TABLE] + item[WorkItem.FIRST_SPLIT] * SPLIT_PAGES)).load(SPLIT_PAGES)

        total, kept, moved = count[0].to(i64), k.variable(i64, 0), k.variable(i64, 0)
        with k.range(total) as index:
            _, tokens, position, _, split, splits, *_ = record(items, index, WorkItem)
            item = items + kept * size
            item.store((items + index * size).load(size))
            kept.set(kept + 1)
            with k.when((splits == 1) & (position >= (split + 1) * SPLIT_KEYS)):
                bucket = pages_of(item)[0] & _BUCKETS - 1
                joins = k.variable(i32, 0)
                with k.when(lengths[bucket] + tokens <= self.item_tokens):
                    first = items + firsts[bucket] * size
                    with k.when((first[WorkItem.FIRST_SPLIT] == split) & ~any_lane(pages_of(first) != pages_of(item))):
                        # Its place is counted from the end, since the length of the list is not known yet.
                        moved.set(moved + 1)
                        item[WorkItem.NEXT], first[WorkItem.NEXT] = first[WorkItem.NEXT], total - moved
                        (linked + (total - moved) * size).store(item.load(size))
                        lengths[bucket] += tokens
                        kept.set(kept - 1)
                        joins.set(1)
                with k.when(joins == 0):
                    firsts[bucket], lengths[bucket] = kept - 1, tokens
        with k.range(kept, total) as index:
            (items + index * size).store((linked + index * size).load(size))
        count[0] = kept
