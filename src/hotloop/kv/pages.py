"""A free list of pages."""

from array import array


class PagePool:
    """Pages are promised when a sequence starts, so it never runs dry, but handed out only as it grows."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.unpromised = capacity
        self._returned: list[int] = []  # used before fresh ones, whose memory has not been touched yet
        self._fresh = 0

    @property
    def held(self) -> int:
        return self._fresh - len(self._returned)

    def promise(self, count: int) -> bool:
        if count > self.unpromised:
            return False
        self.unpromised -= count
        return True

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        self._fresh += 1
        return self._fresh - 1

    def release(self, pages: "array[int]", promised: int) -> None:
        self._returned.extend(reversed(pages))
        self.unpromised += promised
