"""Starts other parts of hotloop in processes of their own."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


def spawn(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """It imports from exactly where this process does."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *arguments], env=environment, **options)


def how_it_ended(process: "subprocess.Popen[bytes]") -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    status = process.returncode or 0
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"ended with {f'signal {-status}' if status < 0 else f'status {status}'}"


def keep_to(cpus: Sequence[int]) -> None:
    """Holds this thread, and those that it starts, to those CPUs. The memory that they touch first is then near."""
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)


def leave_signals_to_parent() -> None:
    """Terminals and service managers signal every process at once. A child ends when its parent's pipe does."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
