"""Tells a slow process from a stuck one, by whether anything that counts its work has moved."""

import resource
from collections.abc import Callable


class Progress:
    """Watches some counters of work, and this process's disk traffic."""

    def __init__(self, counters: Callable[[], object]) -> None:
        self._counters = counters
        self._seen: object = None

    def was_made(self) -> bool:
        """Returns whether anything moved since the last call. Disk traffic counts, as weights or KV may be there."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        seen, self._seen = self._seen, (self._counters(), usage.ru_inblock, usage.ru_oublock)
        return seen != self._seen
