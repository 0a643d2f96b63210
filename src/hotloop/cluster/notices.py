"""What a replica says while it starts. Ray would bury it in a log on some node."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PREFIX, _MAX_LINES = "hotloop: ", 50


class Notices:
    def __init__(self) -> None:
        self.lines: list[str] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """To this process's stderr, and for good to that of those it starts meanwhile. The log still gets it all."""
        log, (reader, writer) = os.dup(2), os.pipe()
        threading.Thread(target=self._copy, args=[reader, os.dup(log)], daemon=True).start()
        os.dup2(writer, 2)
        try:
            yield
        finally:
            os.dup2(log, 2)
            os.close(log)
            os.close(writer)

    def _copy(self, reader: int, log: int) -> None:
        with os.fdopen(reader, errors="replace") as lines, os.fdopen(log, "w", buffering=1, errors="replace") as copy:
            for line in lines:
                copy.write(line)
                if line.startswith(_PREFIX) and len(self.lines) < _MAX_LINES:
                    self.lines.append(line.removeprefix(_PREFIX).rstrip("\n"))
