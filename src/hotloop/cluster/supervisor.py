"""A process that cleans up after the front door, however that ends: it acts when the pipe between them closes.

With `local`, it runs a Ray of one node, and then ends it. With `joined`, it removes an application from a cluster.
"""

import os
import select
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from hotloop.cluster.session import check_address
from hotloop.core.errors import reason

_EXIT_SECONDS = 5


def keep_node(report: TextIO, cpus: int, gpus: int | None, head_address: str | None = None) -> None:
    """Reports the address, then the folder of its files. It also ends if the node does."""
    from hotloop.cluster.loopback import start_node

    folder = Path(tempfile.mkdtemp(prefix="hotloop-ray-"))
    try:
        node: Any = start_node(folder, cpus, gpus, head_address)
        print(node.gcs_address, folder, sep="\n", file=report, flush=True)
        while not select.select([sys.stdin], [], [], 1)[0] and not node.dead_processes():
            pass
    finally:
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _end_descendants() -> None:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), _EXIT_SECONDS)


def keep_application(address: str, name: str) -> None:
    """The front door writes something if it has left nothing behind."""
    if not sys.stdin.read():
        from hotloop.cluster.application import connect, remove

        check_address(address)
        connect(address)
        remove(name)


def main(mode: str, *arguments: str) -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)  # Ray's processes would inherit SIG_IGN
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what Ray prints is no part of the report
    try:
        if mode == "joined":
            keep_application(*arguments)
        else:
            cpus, gpus, *head = arguments
            keep_node(report, int(cpus), int(gpus) if gpus else None, *head)
    except Exception as error:
        with suppress(OSError):
            print("", reason(error), sep="\n", file=report, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
