"""Cuts in at a chosen line of the engine, as a signal handler might."""

import linecache
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import hotloop

PACKAGE = Path(hotloop.__file__).parent
WATCHED = [
    "engine/engine",
    "engine/core",
    "engine/scheduler",
    "engine/admission",
    "engine/sequence",
    "engine/output_processor",
]
WATCHED += ["tokenizer/detokenizer", "executor/model_runner", "device/cpu/pool", "device/cpu/device", "device/device"]


@contextmanager
def at_line(number, action, watched=WATCHED):
    """Calls `action` before the nth line that the engine executes, as a signal handler might be."""
    lines, fired, files = count(), [], {str((PACKAGE / f"{name}.py").resolve(strict=True)) for name in watched}

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line" and not fired and next(lines) >= number and can_be_interrupted(frame):
            fired.append(True)
            action()
        return trace

    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(None)


def can_be_interrupted(frame):
    """Python looks for signals at calls and loops, so never on the way into a release."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return not line.startswith(
        ("try:", "with ", "self._lock.release()", "device._running = None", "self._is_in_use = False")
    )
