"""Joins the allocator's bookkeeping to real pages and a real slow tier, from the engine's start to its stop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from hotloop.core.batch import Batch
from hotloop.core.errors import reason
from hotloop.core.report import notice, warn
from hotloop.core.settings import EngineOptions
from hotloop.core.sizes import format_bytes
from hotloop.graph.runner import Runner
from hotloop.kv.allocator import Allocator, Layout
from hotloop.kv.tiers import Tiers
from hotloop.kv.transfers import Load
from hotloop.swap.mover import Mover, Moves
from hotloop.swap.tier import Origin, SlowTier, clear_file, kv_files, kv_folder


class KvCache:
    def __init__(
        self,
        layout: Layout,
        root: bytes | None,
        movers: Sequence[Moves],
        files: Callable[[], list[Path]] = list,
        lasting: bool = True,
    ) -> None:
        """It takes a mover for each of the layout's ranks. `files` lists where any engine has stored this model's
        blocks. A `lasting` slow tier outlives the process."""
        self._layout, self._root, self.movers, self._files = layout, root, movers, files
        self._lasting = lasting
        self.restart()

    def _homes(self) -> Iterator[tuple[Tiers, Moves]]:
        return zip(self.allocator.tiers[0], self.movers, strict=True)

    def restart(self) -> None:
        """Keeps nothing but the slow tier's cached blocks."""
        self.allocator = Allocator(self._layout, self._root)
        for home, mover in self._homes():
            slots, elsewhere = mover.contents()
            home.restore({tag: slot for tag, slot in slots.items() if slot < home.slow.capacity}, elsewhere)

    @property
    def page_seconds(self) -> float:
        return max(mover.page_seconds for mover in self.movers)

    def make_way(self, batch: Batch) -> None:
        for mover in self.movers:
            mover.make_way(batch)

    def flush(self) -> list[Load]:
        """Carries out the allocator's transfers. Returns the loads that failed, which only an admission has."""
        failed = []
        if transfers := self.allocator.take_transfers():
            for rank, mover in enumerate(self.movers):
                if own := [transfer for transfer in transfers if transfer.owner.rank == rank]:
                    failed += mover.move(own)
        return failed

    def reset(self) -> bool:
        if not self.allocator.reset():
            return False
        for mover in self.movers:
            mover.erase()
        try:
            for path in self._files():
                clear_file(path)
        except OSError as error:
            warn(f"cannot clear {error.filename}: {reason(error)}")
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


def open_kv_cache(runner: Runner, origin: Origin, options: EngineOptions) -> KvCache:
    mover, slots = open_mover(runner, origin, options)
    layout, files = Layout((runner.capacity.pages,), (slots,)), partial(kv_files, kv_folder(), origin.name)
    root = origin.root if options.enable_prefix_caching else None
    return KvCache(layout, root, [mover], files, lasting=not runner.device.properties.target.is_gpu)


def open_mover(runner: Runner, origin: Origin, options: EngineOptions, share: float = 1) -> tuple[Moves, int]:
    """With the number of its slow tier's slots. A rank has that `share` of the slow tier."""
    page_bytes, bound = runner.program.page_bytes, None if options.kv_swap_gb is None else int(options.kv_swap_gb * 1e9)
    if runner.device.properties.target.is_gpu and page_bytes:
        return _open_pinned_mover(runner, bound, share)
    named = origin if options.enable_prefix_caching else None
    slow = _open_slow_tier(named, page_bytes, bound, share) if page_bytes and options.kv_swap_gb != 0 else None
    return Mover(runner.device, runner.cache, page_bytes, slow), slow.slots if slow else 0


def _open_pinned_mover(runner: Runner, bound: int | None, share: float) -> tuple[Moves, int]:
    from hotloop.device.cuda.device import CudaDevice  # a start on the CPU need not pay for these
    from hotloop.swap.pinned import PinnedMover, pinned_slots

    assert isinstance(runner.device, CudaDevice)
    slots = int(pinned_slots(runner.program.page_bytes, bound) * share)
    return PinnedMover(runner.device, runner.cache, runner.program.page_bytes, slots), slots


def _open_slow_tier(origin: Origin | None, page_bytes: int, bound: int | None, share: float) -> SlowTier | None:
    try:
        slow = SlowTier(origin, page_bytes, bound, share)
    except OSError as error:
        warn(
            f"cannot store KV in {kv_folder()} ({reason(error)}), so none will outlast this process; "
            "set HOTLOOP_CACHE_DIR to a writable folder with room, or kv_swap_gb to 0"
        )
        return None
    if origin and (bound is None or slow.is_new):
        notice(
            f"keeping up to {format_bytes(slow.bound)} of the prefix cache on disk, in {slow.folder}; "
            "`hotloop cache clear` empties it, and kv_swap_gb 0 turns it off"
        )
    return slow
