"""How long a cached block is kept after its last use, in either tier."""

import time

LIFETIME_SECONDS = 7 * 24 * 3600
RESOLUTION_SECONDS = 60  # A use this soon after the recorded one is not recorded, so a popular block costs no writes.


def now() -> int:
    """The wall clock is used because these times must outlast the process, and count while the machine sleeps."""
    return int(time.time())


def has_expired(used: float) -> bool:
    """A time far in the future comes from damage or a wrong clock, and must not keep a block for ever."""
    return abs(now() - used) >= LIFETIME_SECONDS
