"""Starts a local Ray or joins a cluster, each under a keeper. It imports no Ray, which reads its settings on import."""

import os
import secrets
import shutil
import socket
import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from hotloop.config import KEY_VARIABLES
from hotloop.core.errors import HotloopError, InputError, brief, reason
from hotloop.core.processes import spawn

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Whatever its name says, this keeps Ray from finding its own address by a route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LOCAL_SETTINGS = {
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through its ports
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_enable_worker_prestart": "0",  # no replica could use such a worker
    "RAY_prestart_worker_first_driver": "0",
}
_CONNECT_SECONDS = 10


def prepare_environment(local: bool) -> None:
    if not all(map(find_spec, ["ray", "grpc", "aiohttp"])):
        raise InputError("--replicas needs Ray Serve; install hotloop with its ray extra: pip install 'hotloop[ray]'")
    os.environ.update(SETTINGS, RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP="0")  # the balancer takes no locks
    if local:
        os.environ.update(_LOCAL_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    for name in KEY_VARIABLES:
        os.environ.pop(name, None)


class Supervisor:
    def __init__(self, *arguments: str) -> None:
        """It has a session of its own, so that Ctrl-C at a terminal reaches only the front door."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = spawn("hotloop.cluster.supervisor", *arguments, start_new_session=True, **pipes)
        self._folder: str | None = None

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_for_node(self) -> tuple[str, str]:
        """Its address, and the folder of its logs."""
        assert self._process.stdout
        address, detail = (os.fsdecode(self._process.stdout.readline()).strip() for _ in range(2))
        if not address:
            raise HotloopError(f"a local Ray could not start: {detail or 'its process ended'}")
        self._folder = detail
        return address, str(Path(detail, "session_latest/logs"))

    def close(self) -> None:
        """Returns once it has ended."""
        self._process.communicate(b"done")
        if self._folder:  # in case it was killed
            shutil.rmtree(self._folder, ignore_errors=True)


def check_address(address: str) -> None:
    """Ray itself would try for many minutes."""
    if address == "auto":
        return
    host = port = None
    with suppress(ValueError):
        parts = urlsplit("//" + address)
        host, port = parts.hostname, parts.port
    if not (host and port) or "/" in address:
        remedy = "the HOST:PORT that `ray start --head` printed, or auto"
        raise InputError(f"--ray-address must be {remedy}, not {brief(address)}", "ray_address")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray answers at {brief(address)}: {reason(error)}; check --ray-address") from error
