"""The entry point of a rank's process. Its arguments are its two sockets, its parent's id and its CPUs."""

import os
import socket
import sys

from hotloop.core.processes import leave_signals_to_parent, pin_to_cpus
from hotloop.executor.heartbeat import Heartbeat

if __name__ == "__main__":
    heartbeat_socket, parent, *cpus = map(int, sys.argv[2:])
    leave_signals_to_parent()
    pin_to_cpus(cpus)
    heartbeat = Heartbeat(socket.socket(fileno=heartbeat_socket), parent)
    from hotloop.executor.worker import Worker  # slow to import, so the heartbeat starts first

    Worker(heartbeat).serve()
    os._exit(0)
