"""Starts a local Ray, or joins a cluster. Ray reads its settings when it is imported, so that happens late here."""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from hotloop.config import KEY_VARIABLES
from hotloop.core.errors import HotloopError, InputError, brief, reason
from hotloop.core.logging import fatal
from hotloop.core.processes import spawn

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Whatever its name says, this keeps a local Ray on loopback, and any Ray from probing a route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LOCAL_SETTINGS = {
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through Ray's ports
    "RAY_enable_worker_prestart": "0",  # Idle workers would only slow the start.
    "RAY_prestart_worker_first_driver": "0",
}
_CONNECT_SECONDS = 10
RAY_STOPPED = "the local Ray has stopped"


class LocalRay:
    """A Ray of one node, which a supervisor process runs."""

    def __init__(self, cpus: int, with_gpus: bool) -> None:
        """Returns while it starts. It has a session of its own, so that Ctrl-C reaches only the router."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        gpus = "" if with_gpus else "0"
        self.process = spawn("hotloop.cluster.supervisor", str(cpus), gpus, start_new_session=True, **pipes)
        self.folder = ""

    def wait_for_address(self) -> str:
        assert self.process.stdout
        address, detail = (os.fsdecode(self.process.stdout.readline()).strip() for _ in range(2))
        if not address:
            raise HotloopError(f"a local Ray could not start: {detail or 'its process ended'}")
        self.folder = detail
        return address

    def close(self) -> None:
        """Returns once Ray has ended."""
        if self.process.poll() is None:
            self.process.communicate()
        if self.process.returncode:  # The supervisor was killed before it could clean up.
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            shutil.rmtree(self.folder, ignore_errors=True)


class RaySession:
    """The router's use of Ray: of the cluster at `address`, or else of a local Ray with those resources."""

    def __init__(self, address: str | None, cpus: int, with_gpus: bool) -> None:
        if not all(map(find_spec, ["ray", "aiohttp", "psutil"])):
            raise InputError("--replicas needs Ray; install hotloop with its ray extra: pip install 'hotloop[ray]'")
        os.environ.update(SETTINGS)
        for name in KEY_VARIABLES:
            os.environ.pop(name, None)
        self.replica_environment = {"OPENBLAS_NUM_THREADS": "1"}
        self.logs, self._address, self._local = "Ray's logs", address or "", None
        if address is None:
            os.environ.update(_LOCAL_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
            self.replica_environment["HOME"] = str(Path.home())  # The supervisor gives Ray another.
            self._local = LocalRay(cpus, with_gpus)
        elif address != "auto":
            _check_address(address)

    @property
    def is_running(self) -> bool:
        return not self._local or self._local.process.poll() is None

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Makes this process a Ray driver. Its actors end when it leaves, or dies."""
        import ray

        if self._local:
            self._address = self._local.wait_for_address()
            self.logs = str(Path(self._local.folder, "ray/session_latest/logs"))
        logging.getLogger("ray").disabled = True  # It would repeat, with tracebacks, what the router says in a line.
        warnings.filterwarnings("ignore", module=r"ray\b")
        # Ray prints pages of its logs whenever a process dies, anywhere in the cluster.
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            try:
                ray.init(self._address, log_to_driver=False, logging_level=logging.CRITICAL)
            except (ray.exceptions.RayError, ConnectionError, RuntimeError, ValueError) as error:
                remedy = "this machine must be one of its nodes, with the same Ray, Python and token"
                cause = reason(error).partition(". ")[0]  # Ray's own advice is for its own commands.
                raise HotloopError(f"cannot join the Ray at {brief(self._address)}: {cause}; {remedy}") from error
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # in place of Ray's handler
            try:
                yield
            finally:
                if not self.is_running:  # Any normal exit would spend a minute on trying to reach it.
                    self.close()
                    fatal(RAY_STOPPED)
                    os._exit(1)
                ray.shutdown()

    def close(self) -> None:
        if self._local:
            self._local.close()


def _check_address(address: str) -> None:
    """Raises unless something listens there. Ray itself would try for many minutes."""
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
