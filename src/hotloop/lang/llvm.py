"""Compiles a traced kernel to machine code with LLVM, and loads that code into this process."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import llvmlite
import llvmlite.binding as binding

from hotloop.core.errors import CompileError, reason
from hotloop.core.interrupts import uninterrupted
from hotloop.lang.gpu import GpuTracer
from hotloop.lang.target import HOST_ARCH, Target
from hotloop.lang.tracer import Argument, Kernel, Tracer

COMPILER_VERSION = f"llvmlite {llvmlite.__version__}, LLVM {binding.llvm_version_info}, {binding.get_process_triple()}"
# With LLVM 20, the PTX loses each kernel's block size, and NVIDIA's assembler refuses some kernels.
_MIN_GPU_LLVM = 22


@cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()


@cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot ask on every system
        return frozenset()


def entry_name(kernel: Kernel) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(kernel).__name__).lower()


@dataclass(frozen=True)
class Compiled:
    """A kernel's machine code or PTX, with what a device needs to know to launch it."""

    entry: str
    kind: str  # the target's name
    signature: tuple[Argument, ...]
    workspace_bytes: int  # per thread on a CPU, and per block on a GPU
    code: bytes  # an object file, or PTX
    threads: int = 1  # in a block
    shared_bytes: int = 0


def trace_kernel(kernel: Kernel, target: Target) -> tuple[Tracer, str]:
    """Traces a kernel for a target. Returns the tracer and the LLVM IR."""
    tracer = (GpuTracer if target.is_gpu else Tracer)(entry_name(kernel), target)
    kernel.trace(tracer)
    # Without this attribute, loops become calls to memset.
    attributes = 'nounwind "no-builtins" '
    if isinstance(tracer, GpuTracer):
        attributes += f'"nvvm.reqntid"="{tracer.threads}"'
        attributes += f' "nvvm.minctasm"="{tracer.resident_blocks}"' if tracer.resident_blocks else ""
    else:  # Without this one, 512-bit vectors are halved.
        attributes += f'"prefer-vector-width"="{32 * target.lanes}"'
    return tracer, tracer.finish().replace("nounwind", attributes, 1)


def compile_kernel(kernel: Kernel, target: Target, *, assembly: bool = False) -> Compiled:
    """Compiles to object code, or to assembly text, which is always what a GPU gets. It needs no device."""
    if target.is_gpu and binding.llvm_version_info[0] < _MIN_GPU_LLVM:
        remedy = "run pip install 'llvmlite>=0.50,<0.51'"
        raise CompileError(f"llvmlite {llvmlite.__version__} writes faulty code for GPUs; {remedy}")
    entry, (tracer, text) = entry_name(kernel), trace_kernel(kernel, target)
    # An interrupt inside llvmlite can be swallowed by a finaliser, or make it free an object twice.
    with uninterrupted():
        try:
            machine, module = optimise(text, target)
            as_text = assembly or target.is_gpu
            code = str(machine.emit_assembly(module)).encode() if as_text else machine.emit_object(module)
            del machine, module
        except RuntimeError as error:
            raise CompileError(f"kernel {entry} did not compile for {target.name}: {error}") from error
    signature = tuple(tracer.signature)
    return Compiled(entry, target.name, signature, tracer.workspace_bytes, code, tracer.threads, tracer.shared_bytes)


def optimise(text: str, target: Target) -> tuple[Any, Any]:
    """Optimises the IR. Returns LLVM's target machine, and the module that it is to generate code from."""
    _initialise()
    foreign = "nvptx64-nvidia-cuda" if target.is_gpu else f"{target.arch}-unknown-linux-gnu"
    triple = binding.get_process_triple() if target.arch == HOST_ARCH else foreign
    features = ",".join(f"+{feature}" for feature in target.features)
    if target.has("avx512vnni") or target.has("avxvnni"):
        features += ",+fast-dpwssd"  # Otherwise LLVM splits vpdpwssd in two, for a latency that a tile's sums hide.
    llvm_target = binding.Target.from_triple(triple)
    machine = llvm_target.create_target_machine(target.cpu, features, opt=2, reloc="pic", codemodel="small")
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    # Kernels choose their own vectors and unrolling.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine, module


class Linker:
    """Loads object code into this process, and keeps it there until `close`."""

    @uninterrupted()
    def __init__(self) -> None:
        _initialise()
        self._jit = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._libraries: list[Any] = []
        self._numbers = count()

    @uninterrupted()
    def load(self, code: bytes, entry: str) -> int:
        """Returns the entry's address. The process's symbols are not offered, so an object that needs one fails."""
        library = binding.JITLibraryBuilder().add_object_img(code).export_symbol(entry)
        try:
            self._libraries.append(library.link(self._jit, f"{entry}{next(self._numbers)}"))
        except RuntimeError as error:
            raise CompileError(f"kernel {entry} is damaged or needs an undefined symbol: {reason(error)}") from error
        return int(self._libraries[-1][entry])

    @uninterrupted()
    def close(self) -> None:
        while self._libraries:
            self._libraries.pop().close()
        self._jit.close()
