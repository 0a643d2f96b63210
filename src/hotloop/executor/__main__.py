"""A rank's process. Its arguments are its two sockets, its parent and its CPUs."""

import os
import socket
import sys

from hotloop.core.processes import keep_to, leave_signals_to_parent
from hotloop.executor.heartbeat import Heartbeat


def main(orders: int, beats: int, parent: int, *cpus: int) -> None:
    leave_signals_to_parent()
    keep_to(cpus)
    heartbeat = Heartbeat(socket.socket(fileno=beats), parent)
    from hotloop.executor.worker import Worker  # slow, so the beats come first

    Worker(socket.socket(fileno=orders), heartbeat).serve()
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
