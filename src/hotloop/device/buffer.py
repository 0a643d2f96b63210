"""Defines ranges of device memory. Nothing outside a device may assume that the host can address them."""

from dataclasses import dataclass

from hotloop.core.errors import DeviceError


@dataclass(eq=False, slots=True)
class Allocation:
    """One piece of memory that a device has allocated or mapped."""

    address: int
    size: int
    writable: bool = True
    freed: bool = False


@dataclass(frozen=True, slots=True)
class Buffer:
    """A range of bytes within an allocation."""

    allocation: Allocation
    offset: int
    size: int

    @property
    def address(self) -> int:
        return self.allocation.address + self.offset

    def slice(self, offset: int, size: int | None = None) -> "Buffer":
        size = self.size - offset if size is None else size
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DeviceError(f"{size} bytes at offset {offset} lie outside a buffer of {self.size} bytes")
        return Buffer(self.allocation, self.offset + offset, size)
