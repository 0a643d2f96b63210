"""Joins the KV cache manager's bookkeeping to real pages and a real slow tier, for as long as an engine runs."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from hotloop.abi.batch import Batch
from hotloop.core.errors import reason
from hotloop.core.logging import warn
from hotloop.kv.block_pool import ABSENT, Tier
from hotloop.kv.block_table import SequenceBlocks
from hotloop.kv.hashes import tenant_mark
from hotloop.kv.manager import KVCacheManager, Layout
from hotloop.kv.tiers import Tiers
from hotloop.kv.transfers import Load, Owner
from hotloop.offload.disk import KVConnector
from hotloop.offload.disk_store import clear_file, clear_tenant, kv_folder
from hotloop.offload.sweeper import Sweeper


class KVCache:
    """Owns the `KVCacheManager`, and has connectors carry out the transfers that it asks for."""

    def __init__(
        self,
        layout: Layout,
        root: bytes | None,
        connectors: Mapping[Owner, KVConnector],
        files: Callable[[], list[Path]] = list,
        persistent: bool = True,
        folder: Path | None = None,
    ) -> None:
        """Takes a connector for each group on each rank.

        `files` lists where any engine has stored this model's blocks. A `persistent` slow tier outlives the process.
        Expired blocks are swept from `folder` until the cache closes.
        """
        self._layout, self._root, self.connectors, self._files = layout, root, connectors, files
        self._persistent = persistent
        self.restart()
        self._sweeper = Sweeper(folder) if folder else None

    def _tiers(self) -> Iterator[tuple[Tiers, KVConnector]]:
        return ((tiers, self.connectors[tiers.owner]) for tiers in chain(*self.manager.tiers))

    def restart(self) -> None:
        """Starts a new manager, which knows only the cached blocks in the slow tier."""
        self.manager = KVCacheManager(self._layout, self._root)
        for tiers, connector in self._tiers():
            slots, elsewhere = connector.contents()
            tiers.restore({tag: slot for tag, slot in slots.items() if slot < tiers.slow.capacity}, elsewhere)

    def swap_seconds(self, seq_blocks: SequenceBlocks) -> float:
        """Estimates the time to swap a sequence's blocks out to the slow tier and back in."""
        return sum(
            (2 if block.pages[Tier.SLOW] == ABSENT else 1) * self.connectors[Owner(group, 0)].page_seconds
            for group, table in enumerate(seq_blocks.tables)
            for block in table.within(seq_blocks.num_computed_tokens)
        )

    def before_step(self, batch: Batch) -> None:
        for connector in self.connectors.values():
            connector.before_step(batch)

    def flush(self) -> list[Load]:
        """Carries out the manager's transfers. Returns the loads that failed, which only an admission has."""
        failed = []
        if transfers := self.manager.take_transfers():
            for owner, connector in self.connectors.items():
                if own := [transfer for transfer in transfers if transfer.owner == owner]:
                    failed += connector.move(own)
        return failed

    def reset(self, tenant: bytes | None = None) -> bool:
        """Forgets that tenant's blocks, or with None every block, in both tiers and in all files of this model.

        It refuses while some of those blocks are held.
        """
        if not self.manager.reset(tenant):
            return False
        mark = None if tenant is None else tenant_mark(tenant)
        for connector in self.connectors.values():
            connector.erase(mark)
        try:
            for path in self._files():
                if mark is None:
                    clear_file(path)
                else:
                    clear_tenant(path, mark)
        except OSError as error:
            warn(f"cannot clear {error.filename or kv_folder()}: {reason(error)}")
            return False
        return True

    def close(self, consistent: bool) -> None:
        """Saves the cached blocks. Unless the bookkeeping is `consistent`, only stores under way are finished."""
        saved = False
        try:
            if consistent and self._persistent:
                for tiers, connector in self._tiers():
                    tiers.unsave(connector.lost())
                self.manager.save_cached()
                self.flush()
                saved = True
        finally:
            if self._sweeper:  # A sweep under way would take the files for idle once their locks have gone.
                self._sweeper.close()
            for tiers, connector in self._tiers():
                connector.close([block.tag for block in tiers.slow.cached] if saved else None)
