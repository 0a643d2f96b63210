"""The `hotloop` command. Answers go to stdout; progress, figures and errors go to stderr."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from hotloop.core.errors import HotloopError, reason
from hotloop.core.leftovers import remove_leftovers
from hotloop.core.logging import fatal


def main() -> NoReturn:
    """Runs the command line, and turns each error that a user can cause into one line and an exit status."""
    # NumPy's BLAS is never used, and its threads would spin on the engine's cores while it starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
    sys.stdout, sys.stderr = (stream or Path(os.devnull).open("w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    try:
        from hotloop.cli.app import run_app

        run_app(sys.argv[1:])
        sys.stdout.flush()
        status = 0
    except HotloopError as error:
        status = _fail(str(error))
    except KeyboardInterrupt:
        _leave()
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except MemoryError:
        status = _fail("out of memory; try quantization q4 or a smaller model")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _fail(f"{error.filename or 'input or output failed'}: {reason(error)}")
    sys.exit(status)


def _leave(*_: object) -> NoReturn:
    """Exits at once, since an exception could land inside an import, and a normal exit waits for downloads."""
    remove_leftovers()
    if os.isatty(2):
        os.write(2, b"\n")
    os._exit(130)


def _terminate(*_: object) -> NoReturn:
    """Dies of SIGTERM once nothing unfinished is left. A container's first process cannot, and exits instead."""
    remove_leftovers()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(143)


def _fail(message: str) -> int:
    fatal(message)
    return 1
