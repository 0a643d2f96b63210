"""The scheduler's queues: one for each tenant, and the rules for sharing the engine between them.

A tenant is whoever holds one API key. Without keys there is a single tenant. Tenants get equal numbers of running
sequences, and `priority` only orders the sequences of one tenant.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from hotloop.engine.sequence import Sequence

_BY_SORT_KEY = attrgetter("sort_key")
_BY_LENGTH = attrgetter("request.priority", "uncached_tokens", "sort_key")


class TenantQueue:
    """One tenant's sequences. `running` and `waiting` are sorted by priority, then arrival, then choice."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.shortest: list[Sequence] = []  # These are the waiting ones again, by priority and then by their work.


class Queues:
    """The queues of all tenants that have sequences."""

    def __init__(self) -> None:
        self.tenants: dict[bytes, TenantQueue] = {}  # The one that was admitted longest ago comes first.

    @property
    def running(self) -> list[Sequence]:
        return [sequence for queue in self.tenants.values() for sequence in queue.running]

    @property
    def num_running(self) -> int:
        return sum(len(queue.running) for queue in self.tenants.values())

    @property
    def num_waiting(self) -> int:
        return sum(len(queue.waiting) for queue in self.tenants.values())

    def of(self, sequence: Sequence) -> TenantQueue:
        tenant = sequence.request.tenant
        return self.tenants.get(tenant) or self.tenants.setdefault(tenant, TenantQueue())

    def wait(self, sequence: Sequence, uncached_tokens: int) -> None:
        """Puts a sequence among the waiting ones. `uncached_tokens` is how many tokens it expects to compute."""
        queue, sequence.uncached_tokens = self.of(sequence), uncached_tokens
        _discard(queue.running, sequence, _BY_SORT_KEY)
        insort(queue.waiting, sequence, key=_BY_SORT_KEY)
        insort(queue.shortest, sequence, key=_BY_LENGTH)

    def run(self, sequence: Sequence) -> None:
        queue, tenant = self.of(sequence), sequence.request.tenant
        _discard(queue.waiting, sequence, _BY_SORT_KEY)
        _discard(queue.shortest, sequence, _BY_LENGTH)
        insort(queue.running, sequence, key=_BY_SORT_KEY)
        self.tenants[tenant] = self.tenants.pop(tenant)

    def remove(self, sequence: Sequence) -> None:
        queue = self.of(sequence)
        _discard(queue.running, sequence, _BY_SORT_KEY)
        _discard(queue.waiting, sequence, _BY_SORT_KEY)
        _discard(queue.shortest, sequence, _BY_LENGTH)
        if not (queue.running or queue.waiting):
            del self.tenants[sequence.request.tenant]

    def victim(self) -> Sequence:
        """Returns the sequence to preempt when a running one needs a page: the last of the tenant that runs most."""
        return max(reversed(self.tenants.values()), key=lambda queue: len(queue.running)).running[-1]

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """Returns a running sequence that must make room for this waiting one, if there is any."""
        own = self.of(sequence).running
        if any(len(queue.running) > len(own) + 1 for queue in self.tenants.values()):
            return self.victim()
        if own:
            return own[-1] if own[-1].request.priority > sequence.request.priority else None
        # Not even one sequence of each tenant fits, so the tenants take turns.
        return next((other for other in self.running if other.turn_left <= 0), None)

    def is_next(self, sequence: Sequence) -> bool:
        """Tells whether another choice of this running sequence's request would jump no queue by starting now."""
        own = self.of(sequence)
        if own.waiting and own.waiting[0].sort_key[:2] <= sequence.sort_key[:2]:
            return False
        return not any(queue.waiting and len(queue.running) < len(own.running) for queue in self.tenants.values())


def _discard(sequences: list[Sequence], sequence: Sequence, key: Callable[[Sequence], Any]) -> None:
    place = bisect_left(sequences, key(sequence), key=key)
    if place < len(sequences) and sequences[place] is sequence:
        del sequences[place]
