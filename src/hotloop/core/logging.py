"""Reports notices, warnings and progress to stderr, or to the `hotloop` logger once logging is configured.

A server calls `start_server_log`. From then on, each line has a time, a level and the id of its request.
"""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hotloop.core.leftovers import on_sudden_exit
from hotloop.core.sizes import format_bytes

REQUEST_ID = ContextVar("request_id", default="")  # of the request that the current task serves
FATAL_PREFIX = "hotloop: error: "
_LINE = re.compile(r"\d{4}-\S+Z (\w+) \[\S+\] (.*)")
_INHERITED = "_HOTLOOP_SERVER_LOG"  # This variable tells a child process that it writes to a server's log.
_FIRST_NOTICE_SECONDS, _BYTES_NOTICE_SECONDS, _NOTICE_SECONDS = 2, 10, 30
_logger = logging.getLogger("hotloop")


def printable(text: str) -> str:
    """Returns text on one line, with control characters escaped so that a terminal or log cannot act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _ServerLog(logging.Handler):
    """Writes records to stderr. A bar marks each further line of a traceback, so that none can pass for a record."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            when = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z"
            head = f"{when} {record.levelname} [{getattr(record, 'request_id', '') or REQUEST_ID.get() or '-'}] "
            lines = (printable(line) for line in self.format(record).split("\n") if line)
            sys.stderr.write(head + f"\n{head}| ".join(lines) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def _has_server_log() -> bool:
    return any(isinstance(handler, _ServerLog) for handler in logging.root.handlers)


def start_server_log() -> None:
    """Sends all that this process and its children report to the server's log, warnings and tracebacks included."""
    if not _has_server_log():
        logging.root.addHandler(_ServerLog())
        _logger.setLevel(logging.INFO)
        logging.captureWarnings(True)
        sys.excepthook = lambda kind, error, trace: _logger.error("uncaught exception", exc_info=error)
        threading.excepthook = lambda hook: _logger.error("uncaught exception in a thread", exc_info=hook.exc_value)


def log_variables() -> dict[str, str]:
    """Returns the environment variables with which a child's `inherit_log` makes it log as this process does."""
    return {_INHERITED: "1"} if _has_server_log() else {}


def inherit_log() -> None:
    if os.environ.get(_INHERITED):
        start_server_log()


def adopt_logger(name: str) -> None:
    """Keeps a library that prints its own log from repeating the lines that reach the server's."""
    if _has_server_log():
        logging.getLogger(name).handlers.clear()


def parse_log_line(line: str) -> tuple[str, str]:
    """Returns the level and the message of a line of a server's log. Any other text has an empty level."""
    return (found[1], found[2]) if (found := _LINE.fullmatch(line)) else ("", line)


def _report(level: int, prefix: str, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, "%s", printable(message))
    elif level >= _logger.level and sys.stderr:
        print(prefix + printable(message), file=sys.stderr, flush=True)


def notice(message: str) -> None:
    _report(logging.INFO, "hotloop: ", message)


def warn(message: str) -> None:
    _report(logging.WARNING, "hotloop: warning: ", message)


def fatal(message: str) -> None:
    """Reports the error with which the process is about to exit."""
    if _has_server_log():
        _logger.error("%s%s", FATAL_PREFIX, printable(message))
    else:
        print(FATAL_PREFIX + printable(message), file=sys.stderr, flush=True)


def log_exception(message: str, request_id: str = "") -> None:
    """Reports the exception that is being handled, with its traceback. The id defaults to the current request's."""
    _logger.exception("%s", printable(message), extra={"request_id": request_id})


@contextmanager
def progress(
    description: str, total: int, announce: bool = True, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar, from any thread. Away from a terminal, notices can stand in for it."""
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") in ("dumb", "unknown"):
        yield _ProgressNotices(description, total, in_bytes).advance if announce else lambda amount: None
        return

    from rich import progress as bars
    from rich.console import Console

    label = bars.TextColumn("{task.description}", markup=False)
    amounts = [bars.DownloadColumn(), bars.TransferSpeedColumn()] if in_bytes else [bars.TaskProgressColumn()]
    columns = label, bars.BarColumn(), *amounts, bars.TimeRemainingColumn()
    with (
        on_sudden_exit(lambda: os.write(2, b"\x1b[?25h\n")),  # The bar hides the cursor.
        bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar,
    ):
        task = bar.add_task(printable(description), total=total)
        yield lambda amount: bar.advance(task, amount)


class _ProgressNotices:
    """Tells now and then, in a plain line, how much of some work is done and how long the rest should take."""

    def __init__(self, description: str, total: int, in_bytes: bool) -> None:
        self._description, self._total, self._in_bytes = description, total, in_bytes
        self._done, self._started, self._lock = 0, time.monotonic(), threading.Lock()
        self._due = self._started + (_FIRST_NOTICE_SECONDS if in_bytes else _NOTICE_SECONDS)
        notice(f"{description} ({format_bytes(total)})" if in_bytes else description)

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done = done = self._done + amount
            # Less than a hundredth of the work says little about the rest.
            if (now := time.monotonic()) < self._due or not self._total / 100 <= done < self._total:
                return
            self._due = now + (_BYTES_NOTICE_SECONDS if self._in_bytes else _NOTICE_SECONDS)
        left = round((now - self._started) * (self._total - done) / done)
        sizes = f", {format_bytes(done)} of {format_bytes(self._total)}" if self._in_bytes else ""
        clock = f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02}"
        notice(f"{self._description}: {done / self._total:.0%}{sizes}, {clock} left")
