"""Keeps Ctrl-C out of code that cannot survive it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted(once: bool = False) -> Iterator[None]:
    """Holds back a `KeyboardInterrupt` until the block ends. With `once`, a second one is raised at once."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        if once and caught:
            raise KeyboardInterrupt
        caught.append(number)

    try:
        signal.signal(signal.SIGINT, catch)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if caught:
            raise KeyboardInterrupt
