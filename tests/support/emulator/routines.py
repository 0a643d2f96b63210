"""Host functions for a rewritten kernel to call. They are written in the kernel language, and compiled on first use."""

import sys
from functools import cache

from llvmlite import ir

from hotloop.lang.llvm import Linker, host_features, optimise
from hotloop.lang.target import AVX2, HOST_ARCH
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, Variable, i64, llvm_type

from support.emulator.state import ARRAYS, CONTEXT_WORDS, MAX_THREADS, address_of

HOST = MAX_THREADS  # the context of `launch`'s caller
UNAVAILABLE = (
    None
    if sys.platform == "linux" and HOST_ARCH == "x86_64" and host_features() >= set(AVX2.features)
    else "the GPU emulator needs Linux on x86-64, with AVX2, FMA and F16C"
)

# A context is where to resume, rsp and rbp. The compiler saves whichever other registers are live.
_SWITCH = """
    leaq 1f(%rip), %rax
    movq %rax, (%rdi)
    movq %rsp, 8(%rdi)
    movq %rbp, 16(%rdi)
    movq 16(%rsi), %rbp
    movq 8(%rsi), %rsp
    jmpq *(%rsi)
1:
"""
_LOST = ("rax", "rbx", "rcx", "rdx", *(f"r{n}" for n in range(8, 16)), *(f"ymm{n}" for n in range(16)))
_SWITCH_CONSTRAINTS = "={rdi},={rsi},0,1," + ",".join(f"~{{{name}}}" for name in (*_LOST, "flags", "memory"))

linker = cache(Linker)


class Routine(Tracer):
    """Each of the state's arrays is an attribute of `state`: a pointer, or a variable if it is one word."""

    def __init__(self, entry, result, parameters):
        self._type = ir.FunctionType(llvm_type(result) if result else ir.VoidType(), map(llvm_type, parameters))
        super().__init__(entry, AVX2)
        self.parameters = [Value(self.builder, *pair) for pair in zip(self._function.args, parameters, strict=True)]
        self.state = _State(self)

    def _begin(self, entry):
        self._function = ir.Function(self.module, self._type, entry)
        self._open(self._function)

    def _finish(self):
        if not self.builder.block.is_terminated:
            self.builder.ret_void()

    def context(self, thread):
        return self.state.contexts + thread * CONTEXT_WORDS

    def switch(self, thread, successor):
        """Returns when some thread switches back."""
        contexts = [self.context(number).ir for number in (thread, successor)]
        kind = ir.FunctionType(ir.LiteralStructType([ir.PointerType()] * 2), [ir.PointerType()] * 2)
        self.builder.asm(kind, _SWITCH, _SWITCH_CONSTRAINTS, contexts, side_effect=True)

    def trap_if(self, condition, trap, site, address=0, size=0):
        """Abandons the launch."""
        state = self.state
        with self.builder.if_then(condition.ir, likely=False):
            for field, value in (state.trap, trap), (state.site, site), (state.address, address), (state.size, size):
                field.set(value)
            self.switch(state.thread, HOST)
            self.builder.unreachable()


class _State:
    def __init__(self, k):
        self._k = k

    def __getattr__(self, name):
        type, count = ARRAYS[name]
        pointer = self._k.pointer(self._k.constant(i64, address_of(name)), type)
        return pointer if count > 1 else Variable(pointer.builder, pointer.ir, type)


def routine(result, *parameters):
    """Turns `trace(k, *parameters, **constants)` into a function of the constants that gives the code's address."""

    def decorate(trace):
        @cache
        def address(**constants):
            k = Routine(trace.__name__, result, parameters)
            returned = trace(k, *k.parameters, **constants)
            if result:
                k.builder.ret(returned.ir)
            machine, module = optimise(k.finish().replace("nounwind", 'nounwind "no-builtins"', 1), AVX2)
            return linker().load(machine.emit_object(module), trace.__name__)

        return address

    return decorate
