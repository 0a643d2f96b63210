"""Pages that hold, for each token, a number that stands for its KV: a hash of tenant, salt and all tokens so far."""

from itertools import accumulate

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.kv.block_pool import ABSENT
from hotloop.kv.transfers import Copy, Store, Touch

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
# Few kinds of block, so that prefixes often meet. Two differ only in order, and two only in their last token.
_BLOCKS = [list(range(PAGE_TOKENS)), list(range(PAGE_TOKENS))[::-1], [*range(PAGE_TOKENS - 1), 0]]
PROMPTS = st.builds(
    lambda blocks, tail: [token for block in blocks for token in block] + _BLOCKS[0][:tail] or [7],
    st.lists(st.sampled_from([_BLOCKS[0], *_BLOCKS]), min_size=1, max_size=4) | st.just([]),
    st.sampled_from([0, 0, 1, 5, 31]),
)


def kv_after(previous, token):
    return hash((previous, token))


def kv_of(tokens, salt=b"", tenant=b""):
    start = int.from_bytes(salt, "little") - 3 * int.from_bytes(tenant, "little")
    return list(accumulate(tokens, kv_after, initial=start))[1:]


class FakePages:
    page_seconds = 0.0

    def __init__(self):
        self.fast, self.slow, self.elsewhere = {}, {}, {}
        self.losing = False  # whether stores are lost, as on a full disk
        self.spoiled = set()  # tags whose loads have a right to fail

    def page(self, owner, page):
        return self.fast.setdefault((owner, page), [None] * PAGE_TOKENS)

    def move(self, transfers):
        failed = []
        for transfer in transfers:
            if isinstance(transfer, Touch):
                continue
            page = self.page(transfer.owner, transfer.page)
            if isinstance(transfer, Copy):
                page[:] = self.page(transfer.owner, transfer.source)
            elif isinstance(transfer, Store):
                if self.losing:
                    self.spoiled.add(transfer.tag)
                else:
                    self.slow[transfer.owner, transfer.slot] = transfer, page.copy()
            else:
                own = transfer.slot != ABSENT
                found = self.slow.get((transfer.owner, transfer.slot)) if own else self.elsewhere.get(transfer.tag)
                if found and found[0].tag == transfer.tag:
                    assert found[0].secret == transfer.secret != b""
                    page[:] = found[1]
                else:
                    assert transfer.tag in self.spoiled, "a slot was overwritten, or never written"
                    page[:] = [None] * PAGE_TOKENS
                    failed.append(transfer)
        return failed

    def damage(self, pick):
        if self.slow:
            self.spoiled.add(self.slow.pop(sorted(self.slow)[pick % len(self.slow)])[0].tag)

    def listed(self, owner):
        return {
            store.tag: store.slot
            for store, _ in self.slow.values()
            if store.owner == owner and store.block_index is not None
        }

    def erase(self, mark=None):
        self.slow, self.elsewhere = (
            {key: entry for key, entry in held.items() if mark and not entry[0].tag.endswith(mark)}
            for held in (self.slow, self.elsewhere)
        )

    def of(self, owner):
        return FakeMover(self, owner)


class FakeMover:
    def __init__(self, pages, owner):
        self._pages, self._owner, self.move, self.erase = pages, owner, pages.move, pages.erase

    @property
    def page_seconds(self):
        return self._pages.page_seconds

    def before_step(self, batch):
        pass

    def contents(self):
        return self._pages.listed(self._owner), []

    def lost(self):
        return []

    def close(self, tags):
        pass
