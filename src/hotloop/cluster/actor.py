"""The Ray actor that holds a replica's CPUs and GPUs, and runs its process on their node."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import ray

from hotloop.core.processes import how_it_ended, spawn

_NOTICE, _ERROR, _LISTENING = "hotloop: ", "hotloop: error: ", "hotloop: serving "
_MAX_NOTICES = 50


class ReplicaActor:
    """Starts and stops one replica. Requests do not pass through it."""

    def start(self, settings: bytes, environment: dict[str, str]) -> str:
        """Returns the replica's address at once. Requests wait in the socket's backlog while the model loads."""
        os.environ.update(environment)
        self._notices: list[str] = []
        self._error: str | None = None
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family, backlog=4096) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            number, port = listener.fileno(), listener.getsockname()[1]
            pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
            self._process = spawn("hotloop.cluster.replica", str(number), pass_fds=[number], process_group=0, **pipes)
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()
        assert self._process.stdin
        self._process.stdin.write(settings + b"\n")  # not as an argument, where other users could read the secret
        self._process.stdin.flush()
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def notices(self) -> list[str]:
        """Returns the notices and warnings that the replica has printed."""
        return self._notices

    def terminate(self) -> None:
        """Asks the replica to save its prefix cache and exit."""
        self._process.terminate()

    def finish(self, seconds: float) -> str:
        """Gives the replica that long to exit, kills whatever is left of it, and returns why it ended."""
        try:
            self._process.wait(seconds)
            cause = f"its process {how_it_ended(self._process)}"
        except subprocess.TimeoutExpired:
            cause = "it stopped answering, and was killed"
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._log_reader.join(1)
        return self._error or cause

    def _read_log(self) -> None:
        """Copies the replica's stderr to Ray's log, and keeps the lines that the router shows to the user."""
        for data in self._process.stderr or ():
            line = data.decode(errors="replace").rstrip("\n")
            print(line, file=sys.stderr, flush=True)
            if line.startswith(_ERROR):
                self._error = line.removeprefix(_ERROR)
            elif line.startswith(_NOTICE) and not line.startswith(_LISTENING) and len(self._notices) < _MAX_NOTICES:
                self._notices.append(line.removeprefix(_NOTICE))
