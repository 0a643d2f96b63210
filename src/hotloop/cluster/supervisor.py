"""A process that runs a local Ray, and removes it when the pipe from the router closes, however the router ends."""

import os
import select
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import psutil
import ray

from hotloop.core.errors import reason

_OBJECT_STORE_BYTES = 100 << 20  # Nothing large passes through it, and by default Ray takes 30% of memory.
_EXIT_SECONDS = 5


def _run_ray(report: TextIO, folder: Path, cpus: int, gpus: int | None) -> None:
    """Reports Ray's address and folder, and returns when the router or one of Ray's processes has ended."""
    # Even with usage reporting off, Ray's head asks the clouds' metadata addresses where it runs, unless it finds a
    # cluster configuration in its home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(folder), RAY_TMPDIR=str(folder))
    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # To describe a TPU, Ray would ask a metadata address too.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
    )
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # in place of Ray's handler
    services = psutil.Process().children()
    print(ray.get_runtime_context().gcs_address, folder, sep="\n", file=report, flush=True)
    while not select.select([sys.stdin], [], [], 1)[0]:
        if not all(service.is_running() and service.status() != psutil.STATUS_ZOMBIE for service in services):
            return


def main(cpus: str, gpus: str) -> None:
    """Runs a node with those resources. If `gpus` is empty, Ray counts them."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)  # Ray's processes would inherit SIG_IGN.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What Ray prints is no part of the report.
    # Ray's sockets go there, and TMPDIR may be too long for a socket's path.
    folder = Path(tempfile.mkdtemp(prefix="hotloop-ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    try:
        _run_ray(report, folder, int(cpus), int(gpus) if gpus else None)
    except Exception as error:
        print("", reason(error), sep="\n", file=report, flush=True)
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(psutil.Process().children(), _EXIT_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # At a normal exit, Ray would wait for the processes that were just killed.


if __name__ == "__main__":
    main(*sys.argv[1:])
