"""Tells a slow process from a stuck one, by whether anything that counts its work has moved."""

import resource
from collections.abc import Callable


class Progress:
    def __init__(self, counters: Callable[[], object]) -> None:
        self._counters = counters
        self._seen: object = None

    def was_made(self) -> bool:
        """Compares with the previous call. Traffic to and from the disk counts too, as weights or KV may be there."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        seen, self._seen = self._seen, (self._counters(), usage.ru_inblock, usage.ru_oublock)
        return seen != self._seen
