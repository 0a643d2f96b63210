"""Plain tables, which read the same on a terminal and in a file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hotloop.core.logging import printable

if TYPE_CHECKING:
    from hotloop.engine.core import Engine


def print_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """The first `text_columns` are set to the left, and the figures after them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        print("  ".join(c.ljust(w) if n < text_columns else c.rjust(w) for n, (c, w) in enumerate(cells)).rstrip())


def print_heading(engine: "Engine") -> None:
    checkpoint, device = engine.model.checkpoint, engine.model.device.properties
    workers = "multiprocessors" if device.target.is_gpu else "threads"
    where = f"{device.name}, {device.target.name}, {device.threads} {workers}"
    if (ranks := checkpoint.options.ranks) > 1:
        where = f"{ranks} ranks of {device.name}, {device.target.name}"
    print(printable(f"{checkpoint.name}, {checkpoint.quantization}, on {where}"))
