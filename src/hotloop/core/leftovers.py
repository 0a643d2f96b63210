"""Removes unfinished files when a process has to exit at once, with no time for its `finally` blocks to run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_cleanups: dict[object, Callable[[], object]] = {}


@contextmanager
def on_sudden_exit(cleanup: Callable[[], object]) -> Iterator[None]:
    """Has `remove_leftovers` call `cleanup` if it runs during this block. That may happen on any thread."""
    _cleanups[key := object()] = cleanup
    try:
        yield
    finally:
        del _cleanups[key]


def remove_leftovers() -> None:
    """Runs the cleanups of all open blocks, the innermost first. The caller must then end the process."""
    for cleanup in reversed(_cleanups.copy().values()):
        with suppress(OSError):
            cleanup()
