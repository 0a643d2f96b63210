"""Wraps a GPU's primary context, which other libraries in the process share, and the streams and memory made in it."""

import ctypes
from typing import Any

from hotloop.core.errors import DeviceError
from hotloop.core.interrupts import uninterrupted
from hotloop.device.cuda.driver import Driver, DriverError


class Context:
    """Owns what hotloop makes in a GPU's primary context.

    `with context:` makes it current on this thread for a block.
    """

    def __init__(self, driver: Driver, card: Any) -> None:
        self.api, self.call, self.tidy, self._card = driver.api, driver.call, driver.tidy, card
        self._owned: dict[tuple[str, int], Any] = {}  # by the function that destroys each, and its handle's value
        self.closed = False
        try:
            self._handle = self.call("cuDevicePrimaryCtxRetain", card)
        except DriverError as error:
            raise DeviceError(f"GPU {int(card)} cannot be used ({error.result}); see if it is full or busy") from error

    def __enter__(self) -> None:
        if self.closed:
            raise DeviceError("this device is closed")
        self.call("cuCtxPushCurrent", self._handle)

    def __exit__(self, *_: object) -> None:
        self.tidy("cuCtxPopCurrent")

    def create(self, function: str, *arguments: Any, undo: str) -> Any:
        """Calls a driver function that makes something. `destroy`, or else `close`, will call `undo` on its handle."""
        with uninterrupted(), self:
            handle = self.call(function, *arguments)
            self._owned[undo, int(handle)] = handle
        return handle

    def destroy(self, undo: str, handle: Any) -> None:
        """Gives back what `create` made. A second call does nothing."""
        if not self.closed:
            with uninterrupted(), self:
                if (owned := self._owned.pop((undo, int(handle)), None)) is not None:
                    self.tidy(undo, owned)

    def event(self, timed: bool = False) -> Any:
        flags = self.api.CUevent_flags
        chosen = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        return self.create("cuEventCreate", int(chosen), undo="cuEventDestroy")

    def free_memory(self) -> int:
        with self:
            return int(self.call("cuMemGetInfo")[0])

    def close(self) -> None:
        """Gives back all that was made, piece by piece, since other libraries may keep the context alive."""
        with uninterrupted():
            if self.closed:
                return
            owned = list(self._owned)
            with self:
                for undo, value in owned:
                    if undo == "cuStreamDestroy":
                        self.tidy("cuStreamSynchronize", self._owned[undo, value])
            for undo, value in reversed(owned):
                self.destroy(undo, value)
            self.closed = True
            self.tidy("cuDevicePrimaryCtxRelease", self._card)


class Stream:
    """A stream that is independent of the default one, where other libraries work. The context must be current."""

    def __init__(self, context: Context) -> None:
        self._context = context
        flags = int(context.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = context.create("cuStreamCreate", flags, undo="cuStreamDestroy")
        self._caught_up = context.event()

    def follow(self, other: "Stream") -> None:
        """Holds this stream's later work until the other has done what it has now. The host does not wait."""
        self._context.call("cuEventRecord", self._caught_up, other.handle)
        self._context.call("cuStreamWaitEvent", self.handle, self._caught_up, 0)

    def is_idle(self) -> bool:
        try:
            self._context.call("cuStreamQuery", self.handle)
        except DriverError as error:
            if error.result != "CUDA_ERROR_NOT_READY":
                raise
            return False
        return True

    def synchronize(self) -> None:
        self._context.call("cuStreamSynchronize", self.handle)

    def drain(self) -> None:
        """Waits for the stream without raising, before memory that its work may use is given back."""
        self._context.tidy("cuStreamSynchronize", self.handle)


class Pinned:
    """Host memory that the GPU copies without the host's help. If it is `mapped`, kernels can reach it too."""

    def __init__(self, context: Context, size: int, mapped: bool = False) -> None:
        self._context = context
        flags = int(context.api.CU_MEMHOSTALLOC_DEVICEMAP) if mapped else 0
        self.address = int(context.create("cuMemHostAlloc", size, flags, undo="cuMemFreeHost"))
        self.view = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")

    def device_address(self) -> int:
        with self._context:
            return int(self._context.call("cuMemHostGetDevicePointer", self.address, 0))

    def close(self) -> None:
        self._context.destroy("cuMemFreeHost", self.address)
