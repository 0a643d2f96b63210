"""Sizes a plan and the pools of its KV cache to the options, and to the memory that is free."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import Self

from hotloop.abi.batch import PAGE_TOKENS, SPLIT_PAGES, Capacity, KVCacheSpec
from hotloop.config import MAX_DRAFT_TOKENS, SCORED_ROWS, EngineOptions
from hotloop.core.errors import DeviceError, InputError
from hotloop.core.sizes import ceil_div, format_bytes

RESERVE = 200_000_000  # for Python, the compiler and packing
# Pools that do not grow with a sequence are sized as if the cache were full of sequences of these lengths.
_TOKENS_PER_WINDOW, _TOKENS_PER_STATE = 4096, 1024
_MIN_STATES = 8  # for one sequence's step, with all the snapshots that it can take
# Where memory allows, they grow to suit short sequences too. Each has a state and two snapshots.
_STATES_PER_SEQUENCE, _SHORT_SEQUENCE, _GROWTH_STEPS = 3, 512, 64


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes."""

    free: int
    fixed: int  # whatever the size of the KV cache
    pages: tuple[int, ...]  # of one, in each group

    def cost(self, pools: Sequence[int]) -> int:
        return sum(map(mul, self.pages, pools))

    @classmethod
    def pooled(cls, ranks: Sequence[Self]) -> Self:
        """Of ranks that draw on the same memory."""
        pages = tuple(map(sum, zip(*(own.pages for own in ranks), strict=True)))
        return cls(min(own.free for own in ranks), sum(own.fixed for own in ranks), pages)


def _largest(pools: Callable[[int], list[int]], most: int, needs: Sequence[MemoryBudget], share: float = 1) -> int:
    """The largest argument for which the pools take no more than that share of what is free."""

    def overflows(argument: int) -> bool:
        return any(own.cost(pools(argument)) > (own.free - own.fixed) * share for own in needs)

    return bisect_right(range(most + 1), False, key=overflows) - 1


@dataclass(frozen=True)
class Sizing:
    """A cache's size is given as the pages of full KV that it has, or would have."""

    options: EngineOptions
    groups: tuple[KVCacheSpec, ...]
    vocabulary: int
    context: int

    def _window_pages(self, window: int) -> int:
        """The most that one sequence holds."""
        return ceil_div(window + self.options.max_num_batched_tokens, PAGE_TOKENS) + 3

    def _pool(self, group: KVCacheSpec, size: int) -> int:
        if group.recurrent:
            return _MIN_STATES + size * PAGE_TOKENS // min(self.context, _TOKENS_PER_STATE)
        if not group.window or not self.groups[0].is_full:
            return size
        one, typical = self._window_pages(group.window), min(self.context, max(_TOKENS_PER_WINDOW, 4 * group.window))
        return min(size, max(one, size * one // ceil_div(typical, PAGE_TOKENS)))

    def _ample_pool(self, group: KVCacheSpec, size: int) -> int:
        if not group.recurrent:
            return size
        sequences = min(self.options.max_num_seqs, size * PAGE_TOKENS // min(self.context, _SHORT_SEQUENCE))
        return _MIN_STATES + MAX_DRAFT_TOKENS + _STATES_PER_SEQUENCE * sequences

    def pools(self, size: int, growth: int = 0) -> list[int]:
        bounds = [(self._pool(group, size), self._ample_pool(group, size)) for group in self.groups]
        return [least + max(0, ample - least) * growth // _GROWTH_STEPS for least, ample in bounds]

    def capacity(self, size: int, context: int = 0, growth: int = 0) -> Capacity:
        options, pools = self.options, self.pools(size, growth)
        sequences = min(options.max_num_seqs, options.max_num_batched_tokens)
        samples = min(max(sequences, SCORED_ROWS), options.max_num_batched_tokens)
        states, logprobs = pools.pop() if self.groups[-1].recurrent else 0, min(options.max_logprobs, self.vocabulary)
        sizes = options.max_num_batched_tokens, sequences, samples, context or self.context
        return Capacity(*sizes, tuple(pools), self.vocabulary, logprobs, states)

    def _longest_pages(self) -> int:
        """That the longest sequence holds. Its parts are dealt to the ranks in turn, so the first has the most."""
        rounds, rest = divmod(ceil_div(self.context, PAGE_TOKENS), SPLIT_PAGES * self.options.context_parallel_size)
        whole = rounds * SPLIT_PAGES + min(rest, SPLIT_PAGES)
        paged = [group for group in self.groups if not group.recurrent]
        return max(min(whole, self._window_pages(group.window)) if group.window else whole for group in paged)

    def fit(self, needs: Sequence[MemoryBudget]) -> Capacity:
        """The context is cut to what the cache holds, unless it was asked for. There must be room for a page."""
        options, room, longest = self.options, _largest(self.pools, 2**31, needs), self._longest_pages()
        share = 0.5 / (1 + options.neighbours)
        if options.kv_cache_tokens:
            size = ceil_div(options.kv_cache_tokens, PAGE_TOKENS)
            if size > room:
                wanted, free = (format_bytes(max(own.cost(self.pools(n)) for own in needs)) for n in (size, room))
                raise DeviceError(
                    f"kv_cache_tokens of {options.kv_cache_tokens} needs {wanted}, and {free} is free beside the "
                    f"weights; lower it to {room * PAGE_TOKENS}"
                )
        else:  # Pages take memory only once they are used. Half is left for other programs, unless asked for.
            asked = min(room, longest) if options.max_model_len else 1
            most = self.capacity(1).sequences * max(longest, ceil_div(self.context, PAGE_TOKENS))
            size = max(asked, min(_largest(self.pools, 2**31, needs, share), most))
        growth = max(0, _largest(lambda steps: self.pools(size, steps), _GROWTH_STEPS, needs, share))
        if size >= longest:
            return self.capacity(size, growth=growth)
        context = (size // SPLIT_PAGES * SPLIT_PAGES * options.context_parallel_size + size % SPLIT_PAGES) * PAGE_TOKENS
        if options.max_model_len:
            raise InputError(
                f"max_model_len is {options.max_model_len}, but the KV cache holds {context} tokens; "
                "lower it, or raise kv_cache_tokens",
                "max_model_len",
            )
        return self.capacity(size, context, growth)
