"""What every device provides."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from types import TracebackType
from typing import BinaryIO, Self, TypeAlias

from hotloop.device.buffer import Buffer
from hotloop.device.kernel_cache import KernelCache
from hotloop.device.plan import Call, Plan
from hotloop.device.tuning import Identity, Tuning
from hotloop.lang.target import Target

HostData: TypeAlias = "bytes | bytearray | memoryview | array[int]"


@dataclass(frozen=True)
class Properties:
    """All that tiling may know of a device."""

    name: str
    target: Target
    cores: int
    threads: int
    fast_memory: int  # bytes of first-level data cache per core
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
    live_bytes = 0
    peak_bytes = 0

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def peak_flops(self) -> float:
        """Measures float32 operations per second over all threads."""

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
        """Compiles or finds each kernel, loads it, and checks its arguments."""

    @abstractmethod
    def close(self) -> None:
        """Ends the device's threads, unloads its binaries and frees its memory."""

    def launch(self, call: Call) -> None:
        with closing(self.plan([call])) as plan:
            plan.run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()
