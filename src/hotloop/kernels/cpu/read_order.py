"""Plans the order in which attention reads the pages of one KV split, and what it prefetches on the way.

Memory serves four streams a third faster than one, so pages are read in bundles of four, taking turns. Each side of a
page is cut into strips. The plan lists the split's strips of keys, then its strips of values, then the first strips of
whatever is read next.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hotloop.abi.batch import PAGE_TOKENS, SPLIT_PAGES
from hotloop.kernels.attention_metadata import SPLIT_KEYS
from hotloop.kernels.attention_spec import LOG2_E
from hotloop.kernels.cpu.pages import Cache, HeadPage
from hotloop.lang.maths import log
from hotloop.lang.primitives import prefetch
from hotloop.lang.tracer import CACHE_LINE, Tracer
from hotloop.lang.values import Index, Pointer, Value, f32, i64, u8, u32
from hotloop.lang.vectors import concatenate, maximum, minimum, where

BUNDLE = 4  # It sets the order in which float values are added.
_LEAST_SCALE = 1e-18  # A value whose scale is less was rounded to zeros.
_LEAD = 4  # how many turns ahead a strip is prefetched


class ReadOrder:
    """The list of strips that a task reads. Keys and pages are counted from the start of the split."""

    def __init__(self, k: Tracer, cache: Cache) -> None:
        self._k, self._element, self._integers = k, cache.element, cache.heads.integers
        self.strips = PAGE_TOKENS // k.target.lanes  # in a side
        self._strip_size = cache.heads.padded_head_dim * k.target.lanes
        self._addresses = k.workspace(i64, 2 * SPLIT_PAGES * self.strips + _LEAD)
        self._first_keys = k.workspace(i64, SPLIT_PAGES * self.strips)
        self.key_scales, self.value_scales = (k.workspace(f32, SPLIT_KEYS if self._integers else 0) for _ in range(2))
        # With rotated keys, `value_scales` holds the scales' logarithms, and this their inverses.
        self._rotated, self._head_bytes = cache.heads.is_rotated, 2 * cache.heads.side_bytes
        self.value_inverses = k.workspace(f32, SPLIT_KEYS if self._rotated else 0)
        self._later = k.workspace(i64, SPLIT_PAGES)
        # A latent's pages have no values, so `transpose_latents` lays those of the present split out here.
        self._cache, self._side_size = cache, self.strips * self._strip_size
        self._latents = k.workspace(cache.element, SPLIT_PAGES * self._side_size) if cache.heads.is_latent else None

    def plan(
        self, first: Value, stop: Value, page_at: Callable[[Value], HeadPage], later: Callable[[Index], HeadPage]
    ) -> None:
        """Lists the strips of those keys, gathers their scales, and prefetches the scales of the `later` pages."""
        k = self._k
        self._pages = first // PAGE_TOKENS, (stop - 1) // PAGE_TOKENS + 1
        self.turns = (self._pages[1] - self._pages[0]) * self.strips  # for each side
        with self.bundles() as (first_page, pages, first_turn), k.range(pages) as index:
            page, key = page_at(first_page + index), (first_page + index) * PAGE_TOKENS
            values = self._latents + (first_page + index) * self._side_size if self._latents else page.values
            for strip in range(self.strips):
                turn, offset = first_turn + strip * pages + index, strip * self._strip_size
                self._addresses[turn] = (page.keys + offset).address
                self._addresses[self.turns + turn] = (values + offset).address
                self._first_keys[turn] = key + strip * k.target.lanes
            if self._integers:
                used = k.arange(PAGE_TOKENS) + key < stop
                (self.key_scales + key).store(page.key_scales.load(PAGE_TOKENS))
                value_scales = where(used, page.value_scales.load(PAGE_TOKENS), 0.0)
                if self._rotated:
                    value_scales = maximum(value_scales, _LEAST_SCALE)
                    (self.value_inverses + key).store(1.0 / value_scales)
                    value_scales = log(k, value_scales) * LOG2_E
                (self.value_scales + key).store(value_scales)
                scales = later(first_page + index).key_scales
                for offset in range(0, 2 * PAGE_TOKENS, CACHE_LINE // f32.size):
                    prefetch(k, scales + offset)
        with k.range(SPLIT_PAGES) as index:
            self._later[index] = later(index).keys.address
        (self._addresses + 2 * self.turns).store(self._later.load(_LEAD))

    def transpose_latents(self) -> None:
        """Copies the split's latents from the layout of keys to that of values.

        A register holds several small squares of elements by tokens, and interleaving transposes all of them at once.
        """
        assert self._latents
        k, lanes, cache = self._k, self._k.target.lanes, self._cache
        side = min(8, lanes)
        width, half = 2 * lanes, side // 2
        zips = [
            [start + first + n // 2 + n % 2 * width for start in range(0, width, side) for n in range(side)]
            for first in (0, half)
        ]
        with k.range(self.turns) as turn:
            strip, key = self._strip(turn), self.first_key(turn)
            page = self._latents + key // PAGE_TOKENS * self._side_size
            with k.range(0, cache.heads.value_dim, width) as column:
                for token in range(0, lanes, side):
                    source, target = strip + (column * lanes + token), page + cache.value_at(column, key % PAGE_TOKENS)
                    squares = [range(n, width, side) for n in range(side)]
                    rows = [concatenate([(source + n * lanes).load(side) for n in own]) for own in squares]
                    for _ in range(side.bit_length() - 1):
                        rows = [rows[n].shuffle(order, rows[n + half]) for n in range(half) for order in zips]
                    for n, row in enumerate(rows):
                        (target + cache.value_at(0, token + n)).store(row)

    def prefetch_later(self, part: Value, parts: Value) -> None:
        """Prefetches one of so many parts of the `later` pages."""
        k, lines = self._k, self._head_bytes // CACHE_LINE
        share = (parts + (lines * 2 - 1)).to(u32) // parts.to(u32)
        with k.range(part * share.to(i64), minimum((part + 1) * share.to(i64), lines * 2)) as line:
            for n in range(BUNDLE):
                prefetch(k, k.pointer(self._later[line // lines * BUNDLE + n], u8) + line % lines * CACHE_LINE)

    @contextmanager
    def bundles(self) -> Iterator[tuple[Value, Value, Value]]:
        """Emits a loop. Yields each bundle's first page, its number of pages and its first turn."""
        first, stop = self._pages
        with self._k.range(first & -BUNDLE, stop, BUNDLE) as start:
            low = maximum(start, first)
            yield low, minimum(start + BUNDLE, stop) - low, (low - first) * self.strips

    def _strip(self, turn: Value) -> Pointer:
        return self._k.pointer(self._addresses[turn], self._element)

    def keys(self, turn: Value) -> tuple[Pointer, Pointer]:
        """Returns a strip of keys, and the one to prefetch while it is read."""
        return self._strip(turn), self._strip(turn + _LEAD)

    def first_key(self, turn: Value) -> Value:
        return self._first_keys[turn]

    def values(self, turn: Value, pages: Value, done: Value) -> tuple[Pointer, Pointer]:
        """Returns the values of the page whose first turn that is, and what to prefetch once `done` are read."""
        turn = self.turns + turn
        return self._strip(turn), self._strip(turn + done // self._strip_size * pages + _LEAD) + done % self._strip_size
