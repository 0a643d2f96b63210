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
from hotloop.swap.mover import Mover
from hotloop.swap.tier import Origin, SlowTier, clear_file, kv_files, kv_folder


class KvCache:
    def __init__(
        self, layout: Layout, root: bytes | None, mover: Mover, files: Callable[[], list[Path]] = list
    ) -> None:
        """`files` lists where any engine has stored this model's blocks."""
        self._layout, self._root, self.mover, self._files = layout, root, mover, files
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
            if consistent:
                self.allocator.tiers[0][0].unsave(self.mover.lost())
                self.allocator.save_cached()
                self.flush()
                identities = [block.tag for block in self.allocator.tiers[0][0].slow.cached]
        finally:
            self.mover.close(identities)


def open_kv_cache(runner: Runner, origin: Origin, options: EngineOptions) -> KvCache:
    page_bytes, caching = runner.program.page_bytes, options.enable_prefix_caching
    slow = _open_slow_tier(origin if caching else None, page_bytes, options.kv_swap_gb)
    layout = Layout((runner.capacity.pages,), (slow.slots if slow else 0,))
    mover = Mover(runner.device, runner.cache, page_bytes, slow)
    return KvCache(layout, origin.root if caching else None, mover, partial(kv_files, kv_folder(), origin.name))


def _open_slow_tier(origin: Origin | None, page_bytes: int, gigabytes: float | None) -> SlowTier | None:
    if gigabytes == 0:
        return None
    try:
        slow = SlowTier(origin, page_bytes, None if gigabytes is None else int(gigabytes * 1e9))
    except OSError as error:
        warn(
            f"cannot store KV in {kv_folder()} ({reason(error)}), so none will outlast this process; "
            "set HOTLOOP_CACHE_DIR to a writable folder with room, or kv_swap_gb to 0"
        )
        return None
    if origin and (gigabytes is None or slow.is_new):
        notice(
            f"keeping up to {format_bytes(slow.bound)} of the prefix cache on disk, in {slow.folder}; "
            "`hotloop cache clear` empties it, and kv_swap_gb 0 turns it off"
        )
    return slow
