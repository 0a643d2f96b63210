"""Compiles each kernel once, across threads and processes."""

import hashlib
import inspect
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from hotloop.core.errors import CompileError, reason
from hotloop.core.files import is_long_unused, is_private, locked, note_use, publishing, source_digest, sweep
from hotloop.core.report import warn
from hotloop.device.binary import Binary
from hotloop.lang.llvm import COMPILER_VERSION, entry_name
from hotloop.lang.target import Target
from hotloop.lang.tracer import Kernel

KERNEL_NAME = r"\w+-[0-9a-f]{32}"  # an entry's name and its key
FILE_NAME = rf"{KERNEL_NAME}\.(kernel|verdict|partial|lock)"


def _shared_source() -> bytes:
    """All code that a kernel can call while it is traced. Reading it is far quicker than tracing."""
    return source_digest("core", "lang", "kernels") + source_digest("ranks")


@cache
def _own_source(kind: type) -> bytes:
    return Path(inspect.getfile(kind)).read_bytes()


def kernel_key(kernel: Kernel, target: Target) -> str:
    kind: type = type(kernel)
    described = f"{kernel!r} {target!r} {COMPILER_VERSION}".encode()
    return hashlib.sha256(_shared_source() + _own_source(kind) + described).hexdigest()[:32]


class KernelCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.compilations = 0
        self._binaries: dict[tuple[Kernel, Target], Binary] = {}
        self._lock = threading.Lock()
        self._writable = True
        self._is_sweep_due = False

    def get(self, kernel: Kernel, target: Target) -> Binary:
        with self._lock:
            binary = self._binaries.get((kernel, target))
            if binary is None:
                path = self.folder / f"{entry_name(kernel)}-{kernel_key(kernel, target)}.kernel"
                binary = self._binaries[kernel, target] = self._read(path) or self._build(kernel, target, path)
            return binary

    def reclaim(self) -> None:
        """Deletes the kernels that have long gone unused, such as those of earlier releases.

        There may be thousands, so it looks only if this process has compiled one, or was the day's first to use one.
        """
        if self._is_sweep_due:
            self._is_sweep_due = False
            sweep(self.folder, FILE_NAME, lambda path: is_long_unused(path.stat()))

    def _read(self, path: Path) -> Binary | None:
        with suppress(OSError), path.open("rb", buffering=0) as file:
            self._is_sweep_due |= note_use(file)
        return read_binary(path)

    def _build(self, kernel: Kernel, target: Target, path: Path) -> Binary:
        binary = None
        if self._writable:
            try:
                with locked(path):
                    binary = read_binary(path)  # another process may have built it while this one waited
                    if binary is None:
                        binary = self._compile(kernel, target)
                        with publishing(path) as file:
                            file.write(binary.serialise())
            except OSError as error:
                self._writable = False
                warn(
                    f"cannot store kernels in {self.folder} ({reason(error)}), so they will be compiled at each "
                    "start; set HOTLOOP_CACHE_DIR to a writable folder"
                )
        return binary or self._compile(kernel, target)

    def _compile(self, kernel: Kernel, target: Target) -> Binary:
        self.compilations += 1
        self._is_sweep_due = True
        return Binary.build(kernel, target)


def read_binary(path: Path) -> Binary | None:
    with suppress(OSError, CompileError), path.open("rb") as file:
        if is_private(os.fstat(file.fileno())):
            return Binary.parse(file.read())
    return None
