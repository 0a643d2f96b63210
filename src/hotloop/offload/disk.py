"""Moves KV pages between a device and the disk. Copies and loads happen at once, and stores on a writer thread.

A store reads its page only when its turn comes. If a step or a transfer needs that page sooner, its bytes are set
aside, or the store is dropped if too many already are. So a step never waits for a write.

There is no lock, which an interrupt could leave held: one thread sets each field of a `_Write`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from hotloop.abi.batch import Batch
from hotloop.core.errors import reason
from hotloop.core.logging import warn
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.kv.block_pool import ABSENT
from hotloop.kv.transfers import Copy, Load, Store, Touch, Transfer
from hotloop.offload.disk_store import DiskStore
from hotloop.offload.page_file import UNLISTED

ASIDE_BYTES, ASIDE_PAGES = 64 << 20, 32  # whichever is more
_MAX_ASIDE_BYTES = 256 << 20  # for recurrent states, which are far larger than pages


class KVConnector(Protocol):
    """Moves the pages of one group on one rank between the device and a slow tier."""

    page_seconds: float

    def move(self, transfers: Iterable[Transfer]) -> list[Load]:
        """Carries out the transfers in order, and returns the loads that failed."""

    def before_step(self, batch: Batch) -> None:
        """Makes sure that no pending store still needs a page that this batch will overwrite."""

    def contents(self) -> tuple[dict[bytes, int], list[bytes]]:
        """Returns the slots of the slow tier's blocks by tag, in eviction order, and the tags in other files."""

    def lost(self) -> list[bytes]:
        """Returns the tags of the blocks whose stores never reached the slow tier."""

    def erase(self, mark: bytes | None = None) -> None:
        """Erases the blocks of the tenant with that mark, or every block if it is None."""

    def close(self, tags: Sequence[bytes] | None) -> None:
        """Finishes all stores. `tags` are those of the slow tier, least recently used first, if known."""


@dataclass(eq=False, slots=True)
class _Write:
    store: Store
    aside: bytearray | None = None  # this or `dropped` is set before the page is overwritten
    dropped: bool = False
    done: bool = False  # set by the writer


class DiskConnector:
    """The `KVConnector` for a CPU. Without a `DiskStore`, it only copies pages within the device."""

    def __init__(self, device: Device, cache: Buffer, page_bytes: int, disk: DiskStore | None, group: int = 0) -> None:
        self._group = group
        self._device, self._cache, self._page_bytes, self._disk = device, cache, page_bytes, disk
        self.page_seconds = 1e-4 + page_bytes / 1e9  # to move one page; an estimate, until some are timed
        self._writes: deque[_Write] = deque()
        self._by_page: dict[int, _Write] = {}  # the writes whose page has not been overwritten
        self._by_slot: dict[int, _Write] = {}
        self._aside = 0
        self._lost: dict[int, bytes] = {}  # by slot, the tags of stores that were dropped or failed
        self._loading, self._writing = bytearray(page_bytes), bytearray(page_bytes)
        # A clean stop records the true order. After a kill, this run's blocks count as newest, and deepest go first.
        self._order = int(time.time()) << 24
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._urgent: deque[Callable[[], None]] = deque()  # tasks that the writer does before any other
        self._warned = False
        self._writer = threading.Thread(target=self._work, name="hotloop-kv", daemon=True)
        if disk:
            self._writer.start()

    def move(self, transfers: Iterable[Transfer]) -> list[Load]:
        """Returns the loads that failed."""
        self._reap()
        failed, touches = [], []
        for transfer in transfers:
            if isinstance(transfer, Touch):
                touches.append(transfer)
                continue
            self._vacate(transfer.page)
            if isinstance(transfer, Copy):
                self._device.copy(self._page(transfer.page), self._page(transfer.source))
            elif isinstance(transfer, Store):
                self._queue(transfer)
            elif not self._load(transfer):
                failed.append(transfer)
        if touches:
            self._tasks.put(partial(self._touch, touches))
        return failed

    def before_step(self, batch: Batch) -> None:
        """Sets aside the pages that the step will overwrite, if they have yet to be stored."""
        if self._writes:
            self._reap()
            for page in batch.written_pages(self._group):
                self._vacate(page)

    def contents(self) -> tuple[dict[bytes, int], list[bytes]]:
        """Finishes all stores, and tells what the slow tier then holds."""
        self._settle()
        return self._disk.contents() if self._disk else ({}, [])

    def lost(self) -> list[bytes]:
        """Finishes all stores, and tells which of those that the slow tier should hold never reached it."""
        if self._writer is not threading.current_thread():  # see `close`
            self._settle()
        return list(self._lost.values())

    def erase(self, mark: bytes | None = None) -> None:
        """Erases the blocks of the tenant with that mark, or with None every block."""
        if mark is not None:
            self._erase_tenant(mark)
            return
        for write in self._writes:
            write.dropped = True
        if self._disk:
            self._tasks.put(self._disk.erase)
        self._settle()

    def _erase_tenant(self, mark: bytes) -> None:
        """Has the writer erase a tenant, so that no store races with it, ahead of other tenants' queued stores."""
        for write in self._writes:
            write.dropped |= write.store.tag.endswith(mark)
        if self._disk:
            done = threading.Event()
            self._urgent.extend([partial(self._disk.erase_tenant, mark), done.set])
            self._wait_for(done)

    def close(self, tags: Sequence[bytes] | None) -> None:
        """Finishes all stores. `tags` are those of the slow tier, least recently used first, if known."""
        if self._disk and tags is not None:
            self._tasks.put(partial(self._disk.own.reorder, {tag: n for n, tag in enumerate(tags, 1)}))
        self._tasks.put(None)
        if self._writer is threading.current_thread():  # the garbage collector can close an engine from any thread
            for write in self._writes:
                write.dropped = True
        elif self._writer.is_alive():
            self._writer.join()

    def _page(self, page: int) -> Buffer:
        return self._cache.slice(page * self._page_bytes, self._page_bytes)

    def _queue(self, store: Store) -> None:
        if older := self._by_slot.get(store.slot):
            older.dropped = True
        self._writes.append(write := _Write(store))
        self._by_page[store.page] = self._by_slot[store.slot] = write
        self._tasks.put(partial(self._write, write))

    def _vacate(self, page: int) -> None:
        """Frees a page from its pending store, by setting its bytes aside or dropping the store."""
        write = self._by_page.pop(page, None)
        if write and not (write.done or write.dropped):
            limit = min(max(ASIDE_PAGES * self._page_bytes, ASIDE_BYTES), _MAX_ASIDE_BYTES)
            if self._aside * self._page_bytes < limit:
                self._device.read(self._page(page), aside := bytearray(self._page_bytes))
                write.aside = aside
                self._aside += 1
            else:
                write.dropped = True

    def _load(self, load: Load) -> bool:
        assert self._disk
        write, data = self._by_slot.get(load.slot), self._loading
        if write and write.store.tag == load.tag and not (write.done or write.dropped):
            if write.aside is None:
                self._device.copy(self._page(load.page), self._page(write.store.page))
                return True
            data = write.aside
        elif load.slot == ABSENT:
            if not self._disk.read_elsewhere(load.tag, load.secret, data):
                return False
        elif not self._disk.own.read(load.slot, load.tag, load.secret, data):
            return False
        self._device.write(self._page(load.page), data)
        return True

    def _reap(self) -> None:
        """Forgets the writes that have finished."""
        while self._writes and self._writes[0].done:
            write = self._writes.popleft()
            self._aside -= int(write.aside is not None)
            for table, key in (self._by_page, write.store.page), (self._by_slot, write.store.slot):
                if table.get(key) is write:
                    del table[key]

    def _settle(self) -> None:
        """Waits for the writer to finish, and clears whatever an interrupt left half done."""
        self._wait_for(threading.Event())
        self._writes, self._by_page, self._by_slot, self._aside = deque(), {}, {}, 0

    def _wait_for(self, reached: threading.Event) -> None:
        """Waits until a task sets the event, which at the latest is when all queued tasks are done."""
        self._tasks.put(reached.set)
        while self._writer.is_alive() and not reached.wait(0.1):
            pass

    def _work(self) -> None:
        assert self._disk
        while task := self._tasks.get():
            while self._urgent:
                self._attempt(self._urgent.popleft())
            self._attempt(task)
            del task  # it may hold a page
        self._disk.close()

    def _attempt(self, task: Callable[[], None]) -> None:
        assert self._disk
        try:
            task()
        except Exception as error:  # whatever it is, it costs only cached blocks
            if not self._warned:
                self._warned = True
                warn(
                    f"cannot store KV in {self._disk.folder} ({reason(error)}), so some will be computed again; "
                    "make room there, or lower kv_swap_gb"
                )

    def _touch(self, touches: list[Touch]) -> None:
        assert self._disk
        for touch in touches:
            if not self._disk.own.touch(touch.slot, touch.tag, touch.used):
                self._lost.setdefault(touch.slot, touch.tag)

    def _write(self, write: _Write) -> None:
        assert self._disk
        store, start = write.store, time.perf_counter()
        self._lost[store.slot] = store.tag
        try:
            if write.aside is None and not write.dropped:
                self._device.read(self._page(store.page), self._writing)
            # Asked again after the read: if either is set by now, the page may have changed under it.
            if not write.dropped:
                order = UNLISTED if store.block_index is None else self._order - store.block_index
                self._disk.own.write(store, order, write.aside or self._writing)
                del self._lost[store.slot]
                self.page_seconds += (time.perf_counter() - start - self.page_seconds) / 16
        finally:
            write.done = True
