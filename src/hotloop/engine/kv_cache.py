"""Joins the allocator's bookkeeping to real pages and a real slow tier, from the engine's start to its stop."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from hotloop.core.errors import reason
from hotloop.core.report import notice, warn
from hotloop.core.settings import EngineOptions
from hotloop.core.sizes import format_bytes
from hotloop.graph.runner import Runner
from hotloop.kv.allocator import Allocator, Layout
from hotloop.swap.mover import Mover, Moves
from hotloop.swap.tier import Origin, SlowTier, clear_file, kv_files, kv_folder


class KvCache:
    def __init__(
        self,
        layout: Layout,
        root: bytes | None,
        mover: Moves,
        files: Callable[[], list[Path]] = list,
        lasting: bool = True,
    ) -> None:
        """`files` lists where any engine has stored this model's blocks. A `lasting` slow tier outlives the process."""
        self._layout, self._root, self.mover, self._files = layout, root, mover, files
        self._lasting = lasting
        self.restart()

    def restart(self) -> None:
        """Keeps nothing but the slow tier's cached blocks."""
        self.allocator = Allocator(self._layout, self._root)
        self.allocator.tiers[0][0].restore(*self.mover.contents())

    def flush(self) -> None:
        """For transfers other than an admission's, among which are no loads."""
        if transfers := self.allocator.take_transfers():
            self.mover.move(transfers)

    def reset(self) -> bool:
        if not self.allocator.reset():
            return False
        self.mover.erase()
        try:
            for path in self._files():
                clear_file(path)
        except OSError as error:
            warn(f"cannot clear {error.filename}: {reason(error)}")
            return False
        return True

    def close(self, consistent: bool) -> None:
        """If the bookkeeping cannot be trusted, only the stores that are under way are finished."""
        identities = None
        try:
            if consistent and self._lasting:
                self.allocator.tiers[0][0].unsave(self.mover.lost())
                self.allocator.save_cached()
                self.flush()
                identities = [block.tag for block in self.allocator.tiers[0][0].slow.cached]
        finally:
            self.mover.close(identities)


def open_kv_cache(runner: Runner, origin: Origin, options: EngineOptions) -> KvCache:
    page_bytes, caching = runner.program.page_bytes, options.enable_prefix_caching
    bound = None if options.kv_swap_gb is None else int(options.kv_swap_gb * 1e9)
    if on_gpu := runner.device.properties.target.is_gpu:
        mover, slots = _open_pinned_mover(runner, bound)
    else:
        slow = None if options.kv_swap_gb == 0 else _open_slow_tier(origin if caching else None, page_bytes, bound)
        mover, slots = Mover(runner.device, runner.cache, page_bytes, slow), slow.slots if slow else 0
    layout, files = Layout((runner.capacity.pages,), (slots,)), partial(kv_files, kv_folder(), origin.name)
    return KvCache(layout, origin.root if caching else None, mover, files, lasting=not on_gpu)


def _open_pinned_mover(runner: Runner, bound: int | None) -> tuple[Moves, int]:
    from hotloop.device.cuda.device import CudaDevice  # a start on the CPU need not pay for these
    from hotloop.swap.pinned import PinnedMover, pinned_slots

    assert isinstance(runner.device, CudaDevice)
    slots = pinned_slots(runner.program.page_bytes, bound)
    return PinnedMover(runner.device, runner.cache, runner.program.page_bytes, slots), slots


def _open_slow_tier(origin: Origin | None, page_bytes: int, bound: int | None) -> SlowTier | None:
    try:
        slow = SlowTier(origin, page_bytes, bound)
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
