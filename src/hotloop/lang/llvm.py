"""From a traced kernel to machine code, and from machine code to an address."""

import re
from functools import cache
from itertools import count
from typing import Any

import llvmlite
import llvmlite.binding as binding

from hotloop.core.errors import CompileError, reason
from hotloop.lang.target import HOST_ARCH, TARGETS, Target
from hotloop.lang.tracer import Kernel, Tracer

COMPILER_VERSION = f"llvmlite {llvmlite.__version__}, LLVM {binding.llvm_version_info}, {binding.get_process_triple()}"


@cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()


@cache
def _host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot ask on every system
        return frozenset()


def runs_here(target: Target) -> bool:
    return target.arch == HOST_ARCH and _host_features().issuperset(target.features)


def host_targets() -> list[Target]:
    """The targets that this processor can execute, fastest first."""
    return [target for target in TARGETS.values() if runs_here(target)]


def entry_name(kernel: Kernel) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(kernel).__name__).lower()


class Compilation:
    """One kernel, traced and optimised for one target. It needs no device."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        _initialise()
        self.entry = entry_name(kernel)
        tracer = Tracer(self.entry, target)
        kernel.trace(tracer)
        self.signature, self.workspace_bytes = tuple(tracer.signature), tracer.workspace_bytes
        # Without the first attribute, loops become calls to memset; without the second, 512-bit vectors are halved.
        attributes = f'nounwind "no-builtins" "prefer-vector-width"="{32 * target.lanes}"'
        text = tracer.finish().replace("nounwind", attributes, 1)
        triple = binding.get_process_triple() if target.arch == HOST_ARCH else f"{target.arch}-unknown-linux-gnu"
        features = ",".join(f"+{feature}" for feature in target.features)
        try:
            self._machine = binding.Target.from_triple(triple).create_target_machine(
                target.cpu, features, opt=2, reloc="pic", codemodel="small"
            )
            self._module = binding.parse_assembly(text, binding.create_context())
            self._module.triple, self._module.data_layout = triple, str(self._machine.target_data)
            self._module.verify()
        except RuntimeError as error:
            raise CompileError(f"kernel {self.entry} did not compile for {target.name}: {error}") from error
        options = binding.create_pipeline_tuning_options(speed_level=1)
        # Kernels choose their own vectors and unrolling.
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = binding.create_pass_builder(self._machine, options)
        passes.getModulePassManager().run(self._module, passes)

    def object_code(self) -> bytes:
        return bytes(self._machine.emit_object(self._module.clone()))

    def assembly(self) -> str:
        return str(self._machine.emit_assembly(self._module.clone()))


class Linker:
    """Loads object code into this process, and keeps it there until `close`."""

    def __init__(self) -> None:
        _initialise()
        self._jit = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._libraries: list[Any] = []
        self._numbers = count()

    def load(self, code: bytes, entry: str) -> int:
        """Returns the entry's address. The process's symbols are not offered, so an object that needs one fails."""
        library = binding.JITLibraryBuilder().add_object_img(code).export_symbol(entry)
        try:
            self._libraries.append(library.link(self._jit, f"{entry}{next(self._numbers)}"))
        except RuntimeError as error:
            raise CompileError(f"kernel {entry} is damaged or needs an undefined symbol: {reason(error)}") from error
        return int(self._libraries[-1][entry])

    def close(self) -> None:
        while self._libraries:
            self._libraries.pop().close()
        self._jit.close()
