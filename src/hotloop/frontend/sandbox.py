"""Runs what a stranger may have written, a template or a schema, in processes that may hang, swell or crash."""

import json
import os
import resource
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from hotloop.core import errors, ipc
from hotloop.core.processes import leave_signals_to_parent

MEMORY_BYTES = 1 << 30
_GRACE_SECONDS = 40  # A process times itself. One that is stopped cannot, and is killed this much later.


class SandboxPool:
    """Calls functions in sandboxed processes: as many as there have been calls at once, each kept for later calls.

    A message's bytes are JSON, which unlike MessagePack can hold a request's lone surrogates and huge integers.
    """

    def __init__(self, subject: str, seconds: float) -> None:
        self._subject, self._seconds = subject, seconds
        self._idle: list[ipc.Child[bytes, bytes]] = []
        self._is_closed = False

    def call(self, function: Callable[..., Any], *arguments: object, param: str) -> Any:
        """Returns the function's result. `param` is the field to blame if it fails or the process dies."""
        request = json.dumps([function.__module__, function.__name__, self._seconds, arguments]).encode()
        child, reply = self._take(), None
        backstop = threading.Timer(self._seconds + _GRACE_SECONDS, child.process.kill)
        backstop.daemon = True
        backstop.start()
        with suppress(ConnectionError):
            child.send(request)
            reply = child.receive()
        overdue = backstop.finished.is_set()
        backstop.cancel()
        if reply is None:
            _end(child)
            slow = child.process.returncode == -signal.SIGALRM or overdue
            cause = f"took longer than the limit of {self._seconds:g} s" if slow else "is too large or too deep"
            raise errors.InputError(f"{self._subject} {cause}", param)
        self._idle.append(child)
        if self._is_closed:
            self.close()
        kind, value = json.loads(reply)
        if kind:
            error = getattr(errors, kind)(value)
            error.param = param
            raise error
        return value

    def _take(self) -> ipc.Child[bytes, bytes]:
        with suppress(IndexError):
            while (child := self._idle.pop()).process.poll() is not None:
                _end(child)
            return child
        try:
            return ipc.Child(__name__, bytes, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        except OSError as error:
            raise errors.DeviceError(f"cannot start a process for {self._subject}: {errors.reason(error)}") from error

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            _end(self._idle.pop())


def _end(child: ipc.Child[bytes, bytes]) -> None:
    child.kill()
    child.close()


def _serve() -> None:
    leave_signals_to_parent()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process even in the midst of native code
    for limit, value in (resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (value, value))
    channel = ipc.connect_to_parent(bytes)
    while request := channel.receive():
        module, name, seconds, arguments = json.loads(request)
        function = getattr(import_module(module), name)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            reply = None, function(*arguments)
        except errors.HotloopError as error:
            reply = type(error).__name__, str(error)  # type: ignore[assignment]
        signal.setitimer(signal.ITIMER_REAL, 0)
        channel.send(json.dumps(reply).encode())
    os._exit(0)


if __name__ == "__main__":
    _serve()
