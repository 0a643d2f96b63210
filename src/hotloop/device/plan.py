"""Describes the calls that a plan is made of: each kernel's arguments, row count, host flag and loop."""

import threading
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hotloop.core.errors import DeviceError, KernelError
from hotloop.device.binary import Binary
from hotloop.device.buffer import Buffer
from hotloop.lang.tracer import ABORTED, TOO_MANY_ROWS, Kernel


class HostFlag:
    """Holds a plan before one of its calls until the host has prepared something, such as a mask."""

    def __init__(self, deadline: float = 60.0) -> None:
        self.deadline = deadline  # seconds
        self.word = array("q", [0])  # what native code reads, so that a flag set in time costs nothing
        self.event = threading.Event()
        self.on_wait: Callable[[], None] | None = None  # called by the plan's own thread if it finds the flag clear

    def set(self) -> None:
        self.word[0] = 1
        self.event.set()

    def clear(self) -> None:
        self.event.clear()
        self.word[0] = 0

    def wait(self, aborted: Callable[[], bool]) -> None:
        """Blocks the plan's own thread, which has found the flag clear, until it is set or the plan is aborted."""
        if self.on_wait:
            self.on_wait()
        deadline = time.monotonic() + self.deadline
        while not self.event.wait(0.02) and not aborted():
            if time.monotonic() > deadline:
                raise KernelError(f"a plan waited {self.deadline:g} s for a host flag that was never set")


@dataclass(frozen=True)
class Rows:
    """Makes a call's size follow an int32 that the host or an earlier call wrote.

    The call runs its tasks once per `block` rows. It is skipped unless min_rows <= rows <= max_rows, which lets two
    calls divide the counts. A count above `capacity`, for which the buffers were checked, fails the plan.
    """

    count: Buffer
    capacity: int
    block: int = 1
    min_rows: int = 1
    max_rows: int = 2**31 - 1


@dataclass(frozen=True)
class Repeat:
    """Closes a loop: the last `calls`, this one included, run as many times as an int32 that the host wrote, or once.

    Loops do not nest, and hold no call that waits for a flag.
    """

    times: Buffer
    calls: int


@dataclass(frozen=True)
class Call:
    """A kernel with its arguments bound to buffers and integers. With `after`, the plan first waits for that flag."""

    kernel: Kernel
    arguments: Mapping[str, Buffer | int]
    tasks: int = 1
    rows: Rows | None = None
    after: HostFlag | None = None
    repeat: Repeat | None = None

    def words(self, binary: Binary) -> list[int]:
        """Checks the arguments against the binary's signature, and returns them in its order."""
        names = [argument.name for argument in binary.signature]
        if self.arguments.keys() != set(names):
            raise DeviceError(f"kernel {binary.entry} takes ({', '.join(names)}), not ({', '.join(self.arguments)})")
        if self.tasks < 0 or (self.rows and (self.rows.block < 1 or self.rows.count.size < 4)):
            raise DeviceError(f"kernel {binary.entry} was given an invalid task count")
        rows = min(self.rows.capacity, self.rows.max_rows) if self.rows else 1
        words = []
        for argument in binary.signature:
            value, problem = self.arguments[argument.name], None
            needed = argument.size + argument.per_row * rows
            if isinstance(value, Buffer) != argument.is_buffer:
                problem = f"must be {'a buffer' if argument.is_buffer else 'an integer'}"
            elif isinstance(value, Buffer):
                if value.size < needed:
                    problem = f"needs {needed} bytes, but has {value.size}"
                elif value.address % argument.alignment:
                    problem = f"must be aligned to {argument.alignment} bytes"
                elif argument.written and not value.allocation.writable:
                    problem = "is read-only"
            if problem:
                raise DeviceError(f"argument {argument.name} of kernel {binary.entry} {problem}")
            words.append(value.address if isinstance(value, Buffer) else value)
        return words

    def buffers(self) -> list[Buffer]:
        counts = [self.rows.count] if self.rows else []
        counts += [self.repeat.times] if self.repeat else []
        return [value for value in self.arguments.values() if isinstance(value, Buffer)] + counts


def check_loops(calls: Sequence[Call]) -> None:
    """Raises unless every `Repeat` closes a loop that a device can run."""
    free = 0  # the first call that a loop may take in
    for number, call in enumerate(calls):
        free = number + 1 if call.after else free
        if call.repeat:
            if not 0 < call.repeat.calls <= number + 1 - free or call.repeat.times.size < 4:
                raise DeviceError(f"call {number} closes an invalid loop")
            free = number + 1


def failure(entry: str, number: int, status: int) -> KernelError:
    """Returns the error for a call that ended with that status."""
    if status == ABORTED:
        return KernelError("the plan was aborted", entry, status)
    problem = "was given more rows than it holds" if status == TOO_MANY_ROWS else f"failed with status {status}"
    return KernelError(f"kernel {entry} (call {number}) {problem}", entry, status)


class Timing(NamedTuple):
    """How long one call of a profiled plan took."""

    seconds: float  # of a call, its barrier included
    busy: float  # for how many of them the average thread was in a task
