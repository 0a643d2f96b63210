"""Reports notices, warnings and progress to stderr, or to the `hotloop` logger once logging is configured."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_logger = logging.getLogger("hotloop")
_NOTICE_SECONDS = 30


def printable(text: str) -> str:
    """Returns text on one line, with control characters escaped so that a terminal or log cannot act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _report(level: int, prefix: str, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, "%s", printable(message))
    elif level >= _logger.level and sys.stderr:
        print(prefix + printable(message), file=sys.stderr, flush=True)


def notice(message: str) -> None:
    _report(logging.INFO, "hotloop: ", message)


def warn(message: str) -> None:
    _report(logging.WARNING, "hotloop: warning: ", message)


@contextmanager
def progress(description: str, total: int, announce: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar. Away from a terminal, notices can stand in for it."""
    if not (sys.stderr and sys.stderr.isatty()):
        done, last = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, last
            done += amount
            if announce and time.monotonic() - last > _NOTICE_SECONDS:
                last = time.monotonic()
                notice(f"{description}: {done / total:.0%}")

        if announce:
            notice(description)
        yield advance
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda amount: bar.advance(task, amount)
