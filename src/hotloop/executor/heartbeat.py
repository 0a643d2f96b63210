"""Tells a rank's parent, over a second socket, that the rank is alive and whether its work has moved on.

A thread serves each end, so heartbeats go on during a long step. A byte from the parent aborts the step.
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
    """The thread that sends a rank's heartbeats. It ends the process once the parent has gone."""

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
