"""What every device provides."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from types import TracebackType
from typing import BinaryIO, Self, TypeAlias

from hotloop.core.errors import DeviceError
from hotloop.core.sizes import format_bytes
from hotloop.device.buffer import Allocation, Buffer
from hotloop.device.kernel_cache import KernelCache
from hotloop.device.plan import Call, Plan
from hotloop.device.tuning import Identity, Tuning
from hotloop.lang.target import Target

HostData: TypeAlias = "bytes | bytearray | memoryview | array[int]"


class SharingError(DeviceError):
    def __init__(self, size: int, cause: str) -> None:
        super().__init__(
            f"too little shared memory: each rank needs {format_bytes(size)} ({cause}); "
            "lower max_num_batched_tokens or max_num_seqs, or use fewer ranks"
        )


@dataclass(frozen=True)
class Properties:
    """All that tiling may know of a device."""

    name: str
    target: Target
    cores: int  # on a GPU, this and `threads` count its multiprocessors
    threads: int
    fast_memory: int  # bytes of first-level data cache per core, or of shared memory that a GPU's block can have
    alignment: int
    total_memory: int

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.target.name, self.threads)


class Device(ABC):
    """Safe to use from any thread. A copy with `blocking=False` may still be under way until `synchronize`."""

    properties: Properties
    kernels: KernelCache
    tuning: Tuning
    identity = ""  # tells this very card and its driver from others
    thread_name = "threads"  # what `Properties.threads` counts
    count = 1  # of the devices of this kind that the process can see
    live_bytes = 0
    peak_bytes = 0
    _closed = False

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def peak_flops(self) -> float:
        """Measures operations per second over all threads: float32 on a CPU, and 16-bit on a GPU's tensor cores."""

    @abstractmethod
    def peak_bandwidth(self) -> float:
        """Measures bytes read from memory per second over all threads."""

    @abstractmethod
    def allocate(self, size: int, purpose: str = "a buffer") -> Buffer:
        """Zeroed memory. `purpose` is for the error, should there be too little."""

    @abstractmethod
    def map_file(self, file: BinaryIO) -> Buffer:
        """A file's bytes, read-only."""

    @abstractmethod
    def share(self, size: int, descriptor: int) -> tuple[Buffer, bytes]:
        """Zeroed memory, and a handle by which other processes `attach` it.

        A CPU keeps it in that empty file, which they must all have open under the same number.
        """

    @abstractmethod
    def attach(self, handle: bytes, size: int) -> Buffer: ...

    def progress(self) -> object:
        """Returns a value that changes as a plan's tasks get done, if the device can tell. Any thread may ask."""
        return None

    def raise_flag(self, flag: Buffer) -> None:
        """Makes it nonzero under a plan that is running. For other threads."""
        self.fill(flag, 1)

    @abstractmethod
    def free(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def fill(self, buffer: Buffer, byte: int) -> None: ...

    @abstractmethod
    def write(self, buffer: Buffer, data: HostData, *, blocking: bool = True) -> None:
        """Copies host data to the start of `buffer`."""

    @abstractmethod
    def read(self, buffer: Buffer, into: bytearray | memoryview, *, blocking: bool = True) -> None:
        """Fills host memory from the start of `buffer`."""

    @abstractmethod
    def copy(self, destination: Buffer, source: Buffer, *, blocking: bool = True) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def plan(self, calls: Sequence[Call]) -> Plan:
        """Compiles or finds each kernel, and checks its arguments. A GPU loads it only when it first runs."""

    @abstractmethod
    def close(self) -> None:
        """Ends the device's threads, unloads its binaries and frees its memory."""

    @abstractmethod
    def _owns(self, allocation: Allocation) -> bool: ...

    def _check_open(self) -> None:
        if self._closed:
            raise DeviceError("this device is closed")

    def _check(self, buffer: Buffer, size: int = 0, writing: bool = False) -> None:
        """Before the buffer's first `size` bytes are used."""
        if not self._owns(buffer.allocation):
            self._check_open()
            problem = "was already freed" if buffer.allocation.freed else "belongs to another device"
            raise DeviceError(f"this buffer of {buffer.size} bytes {problem}")
        if size > buffer.size:
            raise DeviceError(f"a copy of {size} bytes does not fit a buffer of {buffer.size} bytes")
        if writing and not buffer.allocation.writable:
            raise DeviceError(f"this buffer of {buffer.size} bytes is read-only")

    def _check_whole(self, buffer: Buffer) -> None:
        self._check(buffer)
        if buffer.size != buffer.allocation.size:
            raise DeviceError(f"cannot free {buffer.size} bytes out of an allocation of {buffer.allocation.size}")

    def _count_in(self, allocation: Allocation) -> Buffer:
        self.live_bytes += allocation.size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return Buffer(allocation, 0, allocation.size)

    def _count_out(self, allocation: Allocation) -> None:
        allocation.freed = True
        self.live_bytes -= allocation.size

    def launch(self, call: Call) -> None:
        with closing(self.plan([call])) as plan:
            plan.run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()
