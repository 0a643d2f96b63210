"""Calls NVIDIA's driver, and checks every result."""

import ctypes
from importlib import import_module
from typing import Any

from hotloop.core.errors import DeviceError, reason
from hotloop.core.logging import warn


class AbsentError(DeviceError):
    """The cuda extra, the driver or the GPU is missing, which is nothing to warn of."""


class DriverError(DeviceError):
    """A driver function has failed. `result` is the name of its error code."""

    def __init__(self, function: str, result: str) -> None:
        super().__init__(f"the GPU's driver reports {result} from {function}")
        self.result = result


def is_installed() -> bool:
    """Tells whether the driver's library loads, far sooner than importing the bindings would."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


class Driver:
    """The initialised driver, whose functions are called by name."""

    def __init__(self) -> None:
        try:
            self.api: Any = import_module("cuda.bindings.driver")
        except ImportError as error:
            raise AbsentError("the cuda extra is missing; run pip install 'hotloop[cuda]'") from error
        self._reported = ""
        try:
            (result,) = self.api.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise AbsentError("NVIDIA's driver was not found; install it, or use device cpu") from error
        if result.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
            raise AbsentError("NVIDIA's driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        if result:
            raise DeviceError(f"NVIDIA's driver did not start ({result.name}); check nvidia-smi")

    def call(self, function: str, *arguments: Any) -> Any:
        """Calls a function, and returns what follows its result code: nothing, one value or a list."""
        try:
            result, *values = getattr(self.api, function)(*arguments)
        except RuntimeError as error:  # the bindings look each function up by its newest name
            remedy = "upgrade the driver, or install the cuda-bindings of its CUDA version"
            raise DeviceError(f"NVIDIA's driver lacks {function} ({reason(error)}); {remedy}") from error
        if result:
            if result.name != "CUDA_ERROR_NOT_READY":
                self._reported = result.name
            raise DriverError(function, result.name)
        return values[0] if len(values) == 1 else values or None

    def tidy(self, function: str, *arguments: Any) -> None:
        """Calls a function that gives something back, and only warns if it fails.

        After a kernel's fault every call fails alike, which must not hide the first error.
        """
        reported = self._reported
        try:
            self.call(function, *arguments)
        except DriverError as error:
            if error.result != reported:
                warn(str(error))
