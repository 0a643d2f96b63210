"""Chooses a replica for each request. Bookkeeping alone: it knows nothing of Ray, and lives on one event loop."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count

MARKS_PER_REPLICA = 1 << 15  # enough for at least 2 MB of distinct text, or half a million tokens
SLACK, SLOPE = 4, 1.5  # overloaded is at least SLACK + SLOPE x the open requests of the idlest replica
BRANCHES_PER_HOLDER = 4  # a prefix that so many conversations start from is worth computing once more
_OFFERS = 4  # of one replica for one request, before it counts as unresponsive


@dataclass(slots=True)
class _Prefix:
    holders: tuple[str, ...] = ()
    branches: int = 0  # requests that had nothing longer in common with earlier ones


@dataclass(eq=False)
class Ticket:
    """One attempt to have a request answered."""

    number: int
    marks: Sequence[int]
    avoided: set[str]  # unless there is no other
    wanted: str | None
    replica: str | None = None
    offers: int = 0


class Balancer:
    def __init__(self) -> None:
        self.in_turn = False  # round-robin
        self.open: Counter[str] = Counter()  # requests, by replica
        self._given: dict[str, int] = {}  # requests so far, by usable replica
        self._broken: set[str] = set()
        self._prefixes: OrderedDict[int, _Prefix] = OrderedDict()  # by mark, the least recently used first
        self._tickets: dict[int, Ticket] = {}
        self._numbers, self._turns = count(), count()

    @property
    def replicas(self) -> Collection[str]:
        return self._given.keys()

    @property
    def remembered(self) -> int:
        return len(self._prefixes)

    def set_replicas(self, names: Collection[str]) -> None:
        self._broken.intersection_update(names)
        fewest = min(self._given.values(), default=0)  # a newcomer has nothing to catch up on
        self._given = {name: self._given.get(name, fewest) for name in sorted(names) if name not in self._broken}

    def mark_unhealthy(self, name: str) -> None:
        """For good. Ray takes a few health checks to give a replica up."""
        self._broken.add(name)
        self._given.pop(name, None)

    @contextmanager
    def ticket(
        self, marks: Sequence[int] = (), avoided: Iterable[str] = (), wanted: str | None = None
    ) -> Iterator[Ticket]:
        """Its replica counts as loaded with it until the block ends."""
        ticket = Ticket(next(self._numbers), marks, set(avoided), wanted)
        self._tickets[ticket.number] = ticket
        try:
            yield ticket
        finally:
            del self._tickets[ticket.number]
            self._unload(ticket.replica)

    def choose(self, number: int) -> str | None:
        """For the ticket of that number. It is asked again if the replica does not take the request."""
        if not (ticket := self._tickets.get(number)) or not self._given:
            return None
        if ticket.replica in self._given and ticket.offers < _OFFERS:
            ticket.offers += 1
            return ticket.replica
        if ticket.replica:
            ticket.avoided.add(ticket.replica)
            self._unload(ticket.replica)
        ticket.replica, ticket.offers = self._best(ticket), 1
        self.open[ticket.replica] += 1
        return ticket.replica

    def _unload(self, name: str | None) -> None:
        if name:
            self.open[name] -= 1
            if not self.open[name]:
                del self.open[name]

    def _best(self, ticket: Ticket) -> str:
        names = [name for name in self._given if name not in ticket.avoided] or list(self._given)
        if ticket.wanted and ticket.wanted in names:
            return ticket.wanted
        if self.in_turn and ticket.marks and not ticket.avoided:
            return names[next(self._turns) % len(names)]
        best = min(self._suited(ticket.marks, names), key=lambda name: (self.open[name], self._given[name]))
        if ticket.marks and not self.in_turn:
            self._given[best] += 1
            self._remember(ticket.marks, best)
        return best

    def _suited(self, marks: Sequence[int], names: list[str]) -> list[str]:
        """Those with the longest prefix, of all that are not overloaded."""
        too_many = SLACK + SLOPE * min(self.open[name] for name in names)
        allowed = {name for name in names if self.open[name] < too_many}
        for position, mark in enumerate(marks):
            prefix = self._prefixes.get(mark)
            if prefix and (holders := [name for name in prefix.holders if name in allowed]):
                if position:  # else it is the same prompt again
                    prefix.branches += 1
                is_common = position and prefix.branches >= BRANCHES_PER_HOLDER * len(prefix.holders)
                return names if is_common else holders
        return names

    def _remember(self, marks: Sequence[int], name: str) -> None:
        for mark in marks:
            prefix = self._prefixes.setdefault(mark, _Prefix())
            self._prefixes.move_to_end(mark)
            if name not in prefix.holders:
                prefix.holders = (*(holder for holder in prefix.holders if holder in self._given), name)
        while len(self._prefixes) > MARKS_PER_REPLICA * len(self._given):
            self._prefixes.popitem(last=False)


@cache
def balancer_of(application: str) -> Balancer:
    """Ray builds its router from JSON alone, so that finds the front door's balancer by name."""
    return Balancer()
