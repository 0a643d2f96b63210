"""Joins the allocator's bookkeeping to real pages and a real slow tier, from the engine's start to its stop."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from hotloop.config import EngineOptions
from hotloop.core.errors import reason
from hotloop.core.logging import notice, warn
from hotloop.core.sizes import format_bytes
from hotloop.executor.model_runner import ModelRunner
from hotloop.graph.program import Program
from hotloop.kv.manager import Layout
from hotloop.kv.transfers import Owner
from hotloop.offload.disk import DiskConnector, KVConnector
from hotloop.offload.disk_store import CacheNamespace, DiskStore, kv_files, kv_folder
from hotloop.offload.kv_cache import KVCache
from hotloop.offload.sweeper import sweep


def layout_for(program: Program, slots: Sequence[int], ranks: int = 1) -> Layout:
    return Layout(program.capacity.pools, tuple(slots), ranks, groups=program.groups, chunk=program.capacity.tokens)


def kv_cache_of(
    layout: Layout,
    connectors: Mapping[Owner, KVConnector],
    origin: CacheNamespace,
    options: EngineOptions,
    on_gpu: bool,
) -> KVCache:
    root, files = origin.root if options.enable_prefix_caching else None, partial(kv_files, kv_folder(), origin.family)
    return KVCache(layout, root, connectors, files, lasting=not on_gpu, folder=kv_folder())


def open_kv_cache(runner: ModelRunner, origin: CacheNamespace, options: EngineOptions) -> KVCache:
    sweep(kv_folder())
    connectors, slots = zip(
        *open_connectors(runner, origin, options, sum(cache.size for cache in runner.caches)), strict=True
    )
    owned = {Owner(group, 0): connector for group, connector in enumerate(connectors)}
    return kv_cache_of(
        layout_for(runner.program, slots), owned, origin, options, runner.device.properties.target.is_gpu
    )


def open_connectors(
    runner: ModelRunner, origin: CacheNamespace, options: EngineOptions, fast_bytes: int
) -> Iterator[tuple[KVConnector, int]]:
    """Each group's, with its slow tier's slots. Its share of that tier is its share of all ranks' `fast_bytes`."""
    device, rank = runner.device, runner.program.rank
    bound = None if options.kv_swap_gb is None else int(options.kv_swap_gb * 1e9)
    for group, (cache, page_bytes) in enumerate(zip(runner.caches, runner.program.page_bytes, strict=True)):
        share, slow = cache.size / fast_bytes, None
        if device.properties.target.is_gpu and page_bytes:
            from hotloop.device.cuda.device import CudaDevice  # a start on the CPU need not pay for these
            from hotloop.offload.pinned import PinnedConnector, pinned_slots

            assert isinstance(device, CudaDevice)
            slots = int(pinned_slots(page_bytes, bound) * share)
            yield PinnedConnector(device, cache, page_bytes, slots, group), slots
            continue
        if page_bytes and options.kv_swap_gb != 0:
            own = origin if share == 1 and rank.count == 1 else origin.of_part(rank, group)
            slow = _open_slow_tier(own if options.enable_prefix_caching else None, page_bytes, bound, share)
        if slow and slow.path and not group and (bound is None or slow.is_new):
            notice(
                f"keeping up to {format_bytes(slow.bound / share)} of the prefix cache on disk, in {slow.folder}; "
                "`hotloop cache clear` empties it, and kv_swap_gb 0 turns it off"
            )
        yield DiskConnector(device, cache, page_bytes, slow, group), slow.slots if slow else 0


def _open_slow_tier(
    origin: CacheNamespace | None, page_bytes: int, bound: int | None, share: float
) -> DiskStore | None:
    try:
        return DiskStore(origin, page_bytes, bound, share)
    except OSError as error:
        warn(
            f"cannot store KV in {kv_folder()} ({reason(error)}), so none will outlast this process; "
            "set HOTLOOP_CACHE_DIR to a writable folder with room, or kv_swap_gb to 0"
        )
        return None
