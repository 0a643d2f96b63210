"""Compiles each kernel once, across threads and processes."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path

from hotloop.core.digest import source_digest
from hotloop.core.errors import CompileError
from hotloop.core.files import cannot_store, is_long_unused, locked, note_use, open_private, publishing, sweep
from hotloop.core.logging import warn
from hotloop.device.binary import Binary
from hotloop.lang.llvm import COMPILER_VERSION, entry_name
from hotloop.lang.target import Target
from hotloop.lang.tracer import Kernel

KERNEL_NAME = r"\w+-[0-9a-f]{32}"  # an entry's name and its key
FILE_NAME = rf"{KERNEL_NAME}\.(kernel|verdict|partial|lock)"


def kernel_key(kernel: Kernel, target: Target) -> str:
    """Returns a key that changes with the kernel's constants, its target, and any code that it runs while traced."""
    code = source_digest(Binary.__module__, *_modules_of(kernel))
    return hashlib.sha256(code + f"{kernel!r} {target!r} {COMPILER_VERSION}".encode()).hexdigest()[:32]


def _modules_of(value: object) -> Iterator[str]:
    """Yields the modules that define a kernel and its parts, since a kernel need not import the parts that it holds."""
    if is_dataclass(value):
        yield type(value).__module__
        value = tuple(getattr(value, field.name) for field in fields(value))
    for part in value if isinstance(value, tuple) else ():
        yield from _modules_of(part)


class KernelCache:
    """Holds compiled kernels in memory and in a folder. If that cannot be written, it warns once and goes on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.compilations = 0
        self._binaries: dict[tuple[Kernel, Target], Binary] = {}
        self._lock = threading.Lock()
        self._writable = True
        self._is_sweep_due = False

    def get(self, kernel: Kernel, target: Target) -> Binary:
        """Returns the compiled kernel, compiling it if no cache has it."""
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
        with suppress(OSError, CompileError), open_private(path) as file:
            self._is_sweep_due |= note_use(file)
            return Binary.parse(file.read())
        return None

    def _build(self, kernel: Kernel, target: Target, path: Path) -> Binary:
        binary = None
        if self._writable:
            try:
                with locked(path):
                    binary = self._read(path)  # another process may have built it while this one waited
                    if binary is None:
                        binary = self._compile(kernel, target)
                        with publishing(path) as file:
                            file.write(binary.serialise())
            except OSError as error:
                self._writable = False
                warn(cannot_store("kernels", self.folder, error, "they will be compiled at each start"))
        return binary or self._compile(kernel, target)

    def _compile(self, kernel: Kernel, target: Target) -> Binary:
        self.compilations += 1
        self._is_sweep_due = True
        return Binary.build(kernel, target)
