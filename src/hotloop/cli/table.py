"""Prints plain tables, which read the same on a terminal and in a file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hotloop.core.logging import printable

if TYPE_CHECKING:  # `hotloop cache` prints tables too, and needs no engine
    from hotloop.engine.startup import LoadedModel


def print_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """Prints rows with the first `text_columns` aligned left, and the figures after them aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        print("  ".join(c.ljust(w) if n < text_columns else c.rjust(w) for n, (c, w) in enumerate(cells)).rstrip())


def print_heading(model: "LoadedModel") -> None:
    """Prints the model, its format, and what it runs on."""
    device, ranks = model.device.properties, len(model.config.parallel.ranks)
    where = f"{device.name}, {device.target.name}"
    where = f"{ranks} ranks of {where}" if ranks > 1 else f"{where}, {device.threads} {model.device.thread_name}"
    print(printable(f"{model.checkpoint.name}, {model.config.model.quantization}, on {where}"))
