"""Each write to a stream costs the front door a call of Ray's. The more streams it has, the more events share one."""

import asyncio
from collections.abc import Callable

_PER_STREAM, _LONGEST = 0.002, 2.0  # seconds
_UNPACED = 2  # writes: a stream's opening, and its first token


def pause_for(streams: int) -> float:
    return min(_PER_STREAM * streams, _LONGEST)


class Pacer:
    def __init__(self, pause: float, write: Callable[[bytes], None]) -> None:
        self._pause, self._write, self._writes = pause, write, 0
        self._held: list[bytes] = []
        self._timer: asyncio.TimerHandle | None = None

    def put(self, data: bytes) -> None:
        self._held.append(data)
        if not self._timer:
            self._release()

    def close(self) -> bytes:
        """Returns what is still held, so that an answer's end never waits."""
        if self._timer:
            self._timer.cancel()
        return b"".join(self._held)

    def _release(self) -> None:
        self._timer = None
        if self._held:
            self._write(b"".join(self._held))
            self._held.clear()
            self._writes += 1
            if self._writes >= _UNPACED:
                self._timer = asyncio.get_running_loop().call_later(self._pause, self._release)
