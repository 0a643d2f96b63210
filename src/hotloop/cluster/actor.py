"""The Ray actor that holds a replica's CPUs and GPUs, and runs its process on their node."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress

import ray

from hotloop.core.logging import FATAL_PREFIX, parse_log_line
from hotloop.core.processes import how_it_ended, spawn

_MAX_NOTICES = 50


class ReplicaActor:
    """Starts and stops one replica. Requests do not pass through it."""

    def start(self, settings: bytes, environment: dict[str, str]) -> str:
        """Returns the replica's address at once. Requests wait there while the model loads."""
        os.environ.update(environment)
        self._notices: deque[tuple[str, str]] = deque(maxlen=_MAX_NOTICES)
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

    def take_notices(self) -> list[tuple[str, str]]:
        """Returns the level and the text of each notice and warning that the replica has logged since the last call."""
        return [self._notices.popleft() for _ in range(len(self._notices))]

    def terminate(self) -> None:
        """Asks the replica to exit, once it has saved its prefix cache or removed its unfinished files."""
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
            level, message = parse_log_line(line)
            if level == "ERROR" and message.startswith(FATAL_PREFIX):
                self._error = message.removeprefix(FATAL_PREFIX)
            elif level in ("INFO", "WARNING") and not message.startswith("serving "):
                self._notices.append((level, message))
