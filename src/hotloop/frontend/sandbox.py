"""Runs what a stranger may have written, a template or a schema, in processes that may hang, swell or crash."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from hotloop.core import errors
from hotloop.core.processes import leave_signals_to_parent, spawn

MEMORY_BYTES = 1 << 30
_GRACE_SECONDS = 40  # A process times itself. One that is stopped cannot, and is killed this much later.


class SandboxPool:
    """There are as many processes as there have been calls at once. Each is kept for later calls."""

    def __init__(self, subject: str, seconds: float) -> None:
        self._subject, self._seconds = subject, seconds
        self._idle: list[subprocess.Popen[bytes]] = []

    def call(self, function: Callable[..., Any], *arguments: object, param: str) -> Any:
        """Arguments and result are JSON. `param` is the field to blame if the process dies."""
        order = json.dumps([function.__module__, function.__name__, self._seconds, arguments]).encode() + b"\n"
        process, line = self._take(), b""
        assert process.stdin and process.stdout
        backstop = threading.Timer(self._seconds + _GRACE_SECONDS, process.kill)
        backstop.daemon = True
        backstop.start()
        with suppress(BrokenPipeError):
            process.stdin.write(order)
            process.stdin.flush()
            line = process.stdout.readline()
        overdue = backstop.finished.is_set()
        backstop.cancel()
        if not line.endswith(b"\n"):
            slow = _end(process) == -signal.SIGALRM or overdue
            fault = f"took longer than the limit of {self._seconds:g} s" if slow else "is too large or too deep"
            raise errors.InputError(f"{self._subject} {fault}", param)
        self._idle.append(process)
        kind, value = json.loads(line)
        if kind:
            error = getattr(errors, kind)(value)
            error.param = param
            raise error
        return value

    def _take(self) -> "subprocess.Popen[bytes]":
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        try:
            return spawn(__name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        except OSError as error:
            raise errors.DeviceError(f"cannot start a process for {self._subject}: {errors.reason(error)}") from error

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())


def _end(process: "subprocess.Popen[bytes]") -> int:
    process.communicate()
    return process.returncode


def _serve() -> None:
    leave_signals_to_parent()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process even in the midst of native code
    for limit, value in (resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (value, value))
    for line in sys.stdin.buffer:
        module, name, seconds, arguments = json.loads(line)
        function = getattr(import_module(module), name)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            reply = None, function(*arguments)
        except errors.HotloopError as error:
            reply = type(error).__name__, str(error)  # type: ignore[assignment]
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _serve()
