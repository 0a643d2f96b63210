"""Joins the allocator's bookkeeping to real pages and a real slow tier, from the engine's start to its stop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from hotloop.abi.batch import Batch
from hotloop.config import EngineOptions
from hotloop.core.errors import reason
from hotloop.core.logging import notice, warn
from hotloop.core.sizes import format_bytes
from hotloop.executor.model_runner import Runner
from hotloop.graph.program import Program
from hotloop.kv.block_pool import ABSENT, Tier
from hotloop.kv.block_table import Lease
from hotloop.kv.manager import Allocator, Layout
from hotloop.kv.tags import tenant_mark
from hotloop.kv.tiers import Tiers
from hotloop.kv.transfers import Load, Owner
from hotloop.offload.disk import Mover, Moves
from hotloop.offload.disk_store import Origin, SlowTier, clear_file, clear_tenant, kv_files, kv_folder
from hotloop.offload.sweeper import Sweeper, sweep


class KvCache:
    def __init__(
        self,
        layout: Layout,
        root: bytes | None,
        movers: Mapping[Owner, Moves],
        files: Callable[[], list[Path]] = list,
        lasting: bool = True,
        folder: Path | None = None,
    ) -> None:
        """It takes a mover for each group on each rank. `files` lists where any engine has stored this model's
        blocks. A `lasting` slow tier outlives the process. Expired blocks are swept from `folder` until it closes."""
        self._layout, self._root, self.movers, self._files = layout, root, movers, files
        self._lasting = lasting
        self.restart()
        self._sweeper = Sweeper(folder) if folder else None

    def _homes(self) -> Iterator[tuple[Tiers, Moves]]:
        return ((home, self.movers[home.owner]) for home in chain(*self.allocator.tiers))

    def restart(self) -> None:
        """Keeps nothing but the slow tier's cached blocks."""
        self.allocator = Allocator(self._layout, self._root)
        for home, mover in self._homes():
            slots, elsewhere = mover.contents()
            home.restore({tag: slot for tag, slot in slots.items() if slot < home.slow.capacity}, elsewhere)

    def swap_seconds(self, lease: Lease) -> float:
        """Out, and back in."""
        return sum(
            (1 + (block.pages[Tier.SLOW] == ABSENT)) * self.movers[Owner(group, 0)].page_seconds
            for group, table in enumerate(lease.tables)
            for block in table.within(lease.computed)
        )

    def make_way(self, batch: Batch) -> None:
        for mover in self.movers.values():
            mover.make_way(batch)

    def flush(self) -> list[Load]:
        """Carries out the allocator's transfers. Returns the loads that failed, which only an admission has."""
        failed = []
        if transfers := self.allocator.take_transfers():
            for owner, mover in self.movers.items():
                if own := [transfer for transfer in transfers if transfer.owner == owner]:
                    failed += mover.move(own)
        return failed

    def reset(self, tenant: bytes | None = None) -> bool:
        """Forgets that tenant's blocks, or with None every block, in both tiers and in all files of this model.

        It refuses while some of those blocks are held.
        """
        if not self.allocator.reset(tenant):
            return False
        mark = None if tenant is None else tenant_mark(tenant)
        for mover in self.movers.values():
            mover.erase(mark)
        try:
            for path in self._files():
                clear_file(path) if mark is None else clear_tenant(path, mark)
        except OSError as error:
            warn(f"cannot clear {error.filename or kv_folder()}: {reason(error)}")
            return False
        return True

    def close(self, consistent: bool) -> None:
        """If the bookkeeping cannot be trusted, only the stores that are under way are finished."""
        saved = False
        try:
            if consistent and self._lasting:
                for home, mover in self._homes():
                    home.unsave(mover.lost())
                self.allocator.save_cached()
                self.flush()
                saved = True
        finally:
            for home, mover in self._homes():
                mover.close([block.tag for block in home.slow.cached] if saved else None)
            if self._sweeper:
                self._sweeper.close()


def layout_for(program: Program, slots: Sequence[int], ranks: int = 1) -> Layout:
    return Layout(program.capacity.pools, tuple(slots), ranks, groups=program.groups, chunk=program.capacity.tokens)


def kv_cache_of(
    layout: Layout, movers: Mapping[Owner, Moves], origin: Origin, options: EngineOptions, on_gpu: bool
) -> KvCache:
    root, files = origin.root if options.enable_prefix_caching else None, partial(kv_files, kv_folder(), origin.family)
    return KvCache(layout, root, movers, files, lasting=not on_gpu, folder=kv_folder())


def open_kv_cache(runner: Runner, origin: Origin, options: EngineOptions) -> KvCache:
    sweep(kv_folder())
    movers, slots = zip(*open_movers(runner, origin, options, sum(cache.size for cache in runner.caches)), strict=True)
    owned = {Owner(group, 0): mover for group, mover in enumerate(movers)}
    return kv_cache_of(
        layout_for(runner.program, slots), owned, origin, options, runner.device.properties.target.is_gpu
    )


def open_movers(runner: Runner, origin: Origin, options: EngineOptions, fast_bytes: int) -> Iterator[tuple[Moves, int]]:
    """Each group's, with its slow tier's slots. Its share of that tier is its share of all ranks' `fast_bytes`."""
    device, rank = runner.device, runner.program.rank
    bound = None if options.kv_swap_gb is None else int(options.kv_swap_gb * 1e9)
    for group, (cache, page_bytes) in enumerate(zip(runner.caches, runner.program.page_bytes, strict=True)):
        share, slow = cache.size / fast_bytes, None
        if device.properties.target.is_gpu and page_bytes:
            from hotloop.device.cuda.device import CudaDevice  # a start on the CPU need not pay for these
            from hotloop.offload.pinned import PinnedMover, pinned_slots

            assert isinstance(device, CudaDevice)
            slots = int(pinned_slots(page_bytes, bound) * share)
            yield PinnedMover(device, cache, page_bytes, slots, group), slots
            continue
        if page_bytes and options.kv_swap_gb != 0:
            own = origin if share == 1 and rank.count == 1 else origin.of_part(rank, group)
            slow = _open_slow_tier(own if options.enable_prefix_caching else None, page_bytes, bound, share)
        if slow and slow.path and not group and (bound is None or slow.is_new):
            notice(
                f"keeping up to {format_bytes(slow.bound / share)} of the prefix cache on disk, in {slow.folder}; "
                "`hotloop cache clear` empties it, and kv_swap_gb 0 turns it off"
            )
        yield Mover(device, cache, page_bytes, slow, group), slow.slots if slow else 0


def _open_slow_tier(origin: Origin | None, page_bytes: int, bound: int | None, share: float) -> SlowTier | None:
    try:
        return SlowTier(origin, page_bytes, bound, share)
    except OSError as error:
        warn(
            f"cannot store KV in {kv_folder()} ({reason(error)}), so none will outlast this process; "
            "set HOTLOOP_CACHE_DIR to a writable folder with room, or kv_swap_gb to 0"
        )
        return None
