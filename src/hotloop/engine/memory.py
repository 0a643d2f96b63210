"""Sizes a plan and its KV cache to the options, and to the memory that is free."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from hotloop.core.batch import PAGE_TOKENS, PART_PAGES, Capacity
from hotloop.core.errors import DeviceError, InputError
from hotloop.core.settings import EngineOptions
from hotloop.core.sizes import ceil_div, format_bytes
from hotloop.engine.sequence import SCORED_ROWS

RESERVE = 200_000_000  # for Python, the compiler and packing


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    free: int
    fixed: int  # whatever the size of the KV cache
    page: int

    @property
    def room(self) -> int:
        """In pages."""
        return (self.free - self.fixed) // max(1, self.page)

    @classmethod
    def pooled(cls, ranks: Sequence[Self]) -> Self:
        """Of ranks that draw on the same memory."""
        return cls(min(own.free for own in ranks), sum(own.fixed for own in ranks), sum(own.page for own in ranks))

    @classmethod
    def tightest(cls, ranks: Sequence[Self]) -> Self:
        return min(ranks, key=lambda own: own.room)


def sized(options: EngineOptions, vocabulary: int, context: int, pages: int) -> Capacity:
    sequences = min(options.max_num_seqs, options.max_num_batched_tokens)
    samples = min(max(sequences, SCORED_ROWS), options.max_num_batched_tokens)
    logprobs = min(options.max_logprobs, vocabulary)
    return Capacity(options.max_num_batched_tokens, sequences, samples, context, pages, vocabulary, logprobs)


def fit(options: EngineOptions, vocabulary: int, context: int, needs: Needs) -> Capacity:
    """The context is cut to what the cache holds, unless it was asked for. There must be room for a page."""
    room, ranks = needs.room, options.context_parallel_size
    # Parts are dealt to the ranks in turn, so the first has the most.
    rounds, rest = divmod(ceil_div(context, PAGE_TOKENS), PART_PAGES * ranks)
    context_pages = rounds * PART_PAGES + min(rest, PART_PAGES)
    if options.kv_cache_tokens:
        pages = ceil_div(options.kv_cache_tokens, PAGE_TOKENS)
        if pages > room:
            raise DeviceError(
                f"kv_cache_tokens of {options.kv_cache_tokens} needs {format_bytes(pages * needs.page)}, and "
                f"{format_bytes(room * needs.page)} is free beside the weights; lower it to {room * PAGE_TOKENS}"
            )
    else:  # Pages take memory only once they are used. Half is left for other programs, unless asked for.
        asked = min(room, context_pages) if options.max_model_len else 1
        pages = max(asked, min(room // 2, sized(options, vocabulary, context, 1).sequences * context_pages))
    if pages < context_pages:
        context = (pages // PART_PAGES * PART_PAGES * ranks + pages % PART_PAGES) * PAGE_TOKENS
        if options.max_model_len:
            raise InputError(
                f"max_model_len is {options.max_model_len}, but the KV cache holds {context} tokens; "
                "lower it, or raise kv_cache_tokens",
                "max_model_len",
            )
    return sized(options, vocabulary, context, pages)
