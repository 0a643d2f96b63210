"""Copies between the host and a GPU. Data passes through pinned memory, or the driver would make the host wait."""

from collections.abc import Callable

from hotloop.core.sizes import round_up
from hotloop.device.cuda.context import Context, Pinned, Stream

PART_BYTES, PARTS = 2 << 20, 4
_ALIGNMENT = 64


class Uploads:
    """A ring of pinned parts. The host waits only on coming round to a part whose copies the GPU has yet to make."""

    def __init__(self, context: Context, stream: Stream) -> None:
        self._call, self._stream = context.call, stream.handle
        self._ring = Pinned(context, PARTS * PART_BYTES)
        self._copied = [context.event() for _ in range(PARTS)]
        self._place = 0, 0  # the part, and the bytes taken of it: one field, so that an interrupt cannot tear it

    def send(self, address: int, size: int, fill: Callable[[memoryview, int], object]) -> None:
        """Queues a copy to that address. `fill` is given room for each piece, and that piece's offset."""
        for offset in range(0, size, PART_BYTES):
            length = min(PART_BYTES, size - offset)
            start = self._reserve(length)
            fill(self._ring.view[start : start + length], offset)
            self._call("cuMemcpyHtoDAsync", address + offset, self._ring.address + start, length, self._stream)

    def _reserve(self, size: int) -> int:
        part, taken = self._place
        if taken + size > PART_BYTES:
            self._call("cuEventRecord", self._copied[part], self._stream)
            part, taken = (part + 1) % PARTS, 0
            self._call("cuEventSynchronize", self._copied[part])  # one that was never recorded counts as done
        self._place = part, taken + round_up(size, _ALIGNMENT)
        return part * PART_BYTES + taken


class Downloads:
    """A pinned buffer through which the host reads a GPU's memory."""

    def __init__(self, context: Context, stream: Stream) -> None:
        self._call, self._stream = context.call, stream
        self._landing = Pinned(context, PART_BYTES)

    def fetch(self, address: int, into: memoryview) -> None:
        for offset in range(0, len(into), PART_BYTES):
            length = min(PART_BYTES, len(into) - offset)
            self._call("cuMemcpyDtoHAsync", self._landing.address, address + offset, length, self._stream.handle)
            self._stream.synchronize()
            into[offset : offset + length] = self._landing.view[:length]
