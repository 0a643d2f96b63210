"""Starts other parts of hotloop in processes of their own."""

import os
import signal
import subprocess
import sys
from typing import Any


def spawn(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """It imports from exactly where this process does."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *arguments], env=environment, **options)


def leave_signals_to_parent() -> None:
    """Terminals and service managers signal every process at once. A child ends when its parent's pipe does."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
