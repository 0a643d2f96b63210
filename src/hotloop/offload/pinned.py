"""Keeps a GPU's slow tier of KV in pinned host memory, which a separate stream fills and empties while steps run.

That stream does the transfers in their order, after all earlier steps. A later step waits for it only if a page was
brought in, or if it will overwrite one that is still to be stored. The host waits for neither.
"""

from collections.abc import Iterable, Sequence

from hotloop.abi.batch import Batch
from hotloop.core.logging import warn
from hotloop.core.sizes import format_bytes
from hotloop.device.buffer import Buffer
from hotloop.device.cpu.host import Host
from hotloop.device.cuda.context import Pinned, Stream
from hotloop.device.cuda.device import CudaDevice
from hotloop.device.cuda.driver import DriverError
from hotloop.kv.transfers import Copy, Load, Store, Touch, Transfer
from hotloop.offload.disk_store import DEFAULT_BYTES

CHUNK_BYTES = 32 << 20  # pinning takes time and cannot be paged out, so it is done as the tier fills
_BUS_BYTES_PER_SECOND = 1e10  # cautious for PCIe 4


def pinned_slots(page_bytes: int, bound: int | None) -> int:
    """Returns how many pages fit in `bound` bytes, or by default in a part of the host's free memory."""
    return (min(DEFAULT_BYTES, Host().memory()[1] // 4) if bound is None else bound) // page_bytes


class PinnedConnector:
    """The `KVConnector` for a GPU."""

    def __init__(self, device: CudaDevice, cache: Buffer, page_bytes: int, slots: int, group: int = 0) -> None:
        self._device, self._context, self._cache = device, device.context, cache
        self._page_bytes, self._slots, self._group = page_bytes, slots, group
        self.page_seconds = 1e-5 + page_bytes / _BUS_BYTES_PER_SECOND
        self._stream = Stream(self._context)
        device.streams.append(self._stream)
        self._chunk_slots = max(1, CHUNK_BYTES // page_bytes)
        self._chunks: dict[int, Pinned] = {}
        self._can_grow = True
        self._held: dict[int, Store] = {}  # by slot, oldest first
        self._lost: dict[int, bytes] = {}  # by slot, the tags of stores that found no memory
        self._leaving: set[int] = set()  # pages that a store may have yet to read

    def move(self, transfers: Iterable[Transfer]) -> list[Load]:
        """Returns the loads that failed."""
        # Only a file needs to be told of uses, since the manager itself expires what is in memory.
        if not (copies := [transfer for transfer in transfers if not isinstance(transfer, Touch)]):
            return []
        failed = []
        with self._context:
            self._stream.follow(self._device.stream)
            for transfer in copies:
                if isinstance(transfer, Copy):
                    self._copy("cuMemcpyDtoDAsync", self._page(transfer.page), self._page(transfer.source))
                elif isinstance(transfer, Store):
                    self._store(transfer)
                elif not self._load(transfer):
                    failed.append(transfer)
            if not all(isinstance(transfer, Store) for transfer in copies):
                self._hold_steps()
        return failed

    def before_step(self, batch: Batch) -> None:
        """Makes the step wait for the stream if it will overwrite a page that has yet to be stored."""
        if self._leaving:
            with self._context:
                if self._stream.is_idle():
                    self._leaving.clear()
                elif not self._leaving.isdisjoint(batch.written_pages(self._group)):
                    self._hold_steps()

    def contents(self) -> tuple[dict[bytes, int], list[bytes]]:
        """Returns the slots of cached blocks, deepest first. Later steps wait for any transfer still under way."""
        with self._context:
            self._hold_steps()
        listed = [store for store in self._held.values() if store.block_index is not None]
        return {store.tag: store.slot for store in sorted(listed, key=lambda store: -(store.block_index or 0))}, []

    def lost(self) -> list[bytes]:
        return list(self._lost.values())

    def erase(self, mark: bytes | None = None) -> None:
        """Drops the blocks of the tenant with that mark, or with None every block and the memory that held them."""
        if mark is not None:
            self._held = {slot: store for slot, store in self._held.items() if not store.tag.endswith(mark)}
            return
        self._held.clear()
        self._lost.clear()
        if not self._context.closed:
            with self._context:
                self._stream.drain()
        while self._chunks:
            self._chunks.popitem()[1].close()
        self._can_grow = True

    def close(self, tags: Sequence[bytes] | None) -> None:
        """Frees the pinned memory. Nothing outlasts the process, so the order of `tags` does not matter."""
        self.erase()

    def _hold_steps(self) -> None:
        self._device.stream.follow(self._stream)
        self._leaving.clear()

    def _page(self, page: int) -> int:
        return self._cache.slice(page * self._page_bytes, self._page_bytes).address

    def _slot(self, slot: int) -> int:
        chunk, place = divmod(slot, self._chunk_slots)
        return self._chunks[chunk].address + place * self._page_bytes

    def _copy(self, function: str, destination: int, source: int) -> None:
        self._context.call(function, destination, source, self._page_bytes, self._stream.handle)

    def _store(self, store: Store) -> None:
        self._held.pop(store.slot, None)
        self._lost[store.slot] = store.tag
        if self._pin(store.slot // self._chunk_slots):
            self._leaving.add(store.page)
            self._copy("cuMemcpyDtoHAsync", self._slot(store.slot), self._page(store.page))
            self._held[store.slot] = store
            del self._lost[store.slot]

    def _load(self, load: Load) -> bool:
        store = self._held.get(load.slot)
        if store is None or store.tag != load.tag:
            return False
        self._copy("cuMemcpyHtoDAsync", self._page(load.page), self._slot(load.slot))
        return True

    def _pin(self, chunk: int) -> bool:
        if chunk not in self._chunks and self._can_grow:
            slots = min(self._chunk_slots, self._slots - chunk * self._chunk_slots)
            try:
                self._chunks[chunk] = Pinned(self._context, slots * self._page_bytes)
            except DriverError as error:
                if error.result not in ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_OPERATING_SYSTEM"):
                    raise
                self._can_grow = False
                pinned = format_bytes(sum(len(other.view) for other in self._chunks.values()))
                warn(
                    f"cannot pin more than {pinned} of memory for KV, so some will be computed again; lower kv_swap_gb"
                )
        return chunk in self._chunks
