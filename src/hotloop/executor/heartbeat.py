"""A second socket to each rank, served by a thread at both ends, so that neither waits on the other in vain.

A rank's beats show that it is alive even in a long step, and whether its work has moved on.
A byte from the parent aborts the step.
"""

import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from hotloop.core.progress import Progress

BEAT_SECONDS = 0.25
ALIVE, PROGRESSING = b".", b"+"


class Heartbeat:
    """The rank's end. It ends the process once the parent has gone."""

    def __init__(self, connection: socket.socket, parent: int) -> None:
        self._connection, self._parent = connection, parent
        self.on_abort: Callable[[], None] = lambda: None
        self.progress = Progress(lambda: None)
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        try:
            while os.getppid() == self._parent:  # a process that the parent forked would keep the socket open
                with suppress(BlockingIOError):
                    self._connection.send(PROGRESSING if self.progress.was_made() else ALIVE, socket.MSG_DONTWAIT)
                if poll.poll(BEAT_SECONDS * 1000):
                    if not self._connection.recv(1):
                        break
                    self.on_abort()
        finally:
            os._exit(0)
