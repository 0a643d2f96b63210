"""Provides what a warp does together on sm_80 and later: tensor-core products, and the copies that feed them.

A fragment is an 8 x 8 matrix of 16-bit floats. Lane 4g + t has columns 2t and 2t + 1 of row g, as one u32.
"""

from collections.abc import Sequence

from llvmlite import ir

from hotloop.abi.dtypes import DType
from hotloop.lang.gpu import WIDEST_ACCESS, GpuTracer
from hotloop.lang.values import Pointer, Value, f16, f32, i32, llvm_type, u32
from hotloop.lang.vectors import where


def _fields(k: GpuTracer, record: ir.Value, like: Value) -> list[Value]:
    return [Value(k.builder, k.builder.extract_value(record, n), like.type) for n in range(4)]


def mma(k: GpuTracer, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value], dtype: DType) -> list[Value]:
    """Multiplies a 16 x 16 by a 16 x 8 matrix, and adds float32 sums.

    `a` is the upper left, lower left, upper right and lower right quarters. `b` is the upper and lower halves, each
    transposed. `c` is columns 2t and 2t + 1 of row g, then of row g + 8.
    """
    name = "llvm.nvvm.mma.m16n8k16.row.col." + ("bf16" if dtype is DType.BF16 else "f32.f32")
    operands = [value.ir if dtype is DType.BF16 else value.view(f16).ir for value in (*a, *b)]
    result = k.intrinsic(name, ir.LiteralStructType([llvm_type(f32)] * 4), *operands, *(value.ir for value in c))
    result.attributes.add("convergent")  # else LLVM may move it into a branch that only some lanes take
    return _fields(k, result, c[0])


def load_fragments(k: GpuTracer, row: Pointer, transposed: bool = False) -> list[Value]:
    """Loads four 8 x 8 matrices from shared memory. Lane 8m + r gives the address of matrix m's 16-byte row r."""
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.b16.p3"
    return _fields(k, k.intrinsic(name, ir.LiteralStructType([llvm_type(u32)] * 4), row.ir), k.constant(u32, 0))


def copy_async(k: GpuTracer, shared: Pointer, source: Pointer, wanted: Value | None = None) -> None:
    """Starts a copy of 16 bytes from global memory. Unless they are `wanted`, it reads nothing and writes zeros."""
    size = k.constant(i32, WIDEST_ACCESS)
    size = size if wanted is None else where(wanted, size, 0)
    k.intrinsic("llvm.nvvm.cp.async.cg.shared.global.16.s", ir.VoidType(), shared.ir, source.ir, size.ir)


def commit_copies(k: GpuTracer) -> None:
    """Makes a group of this thread's copies since the last one."""
    k.intrinsic("llvm.nvvm.cp.async.commit.group", ir.VoidType())


def await_copies(k: GpuTracer, pending: int) -> None:
    """Waits for all of this thread's groups but the latest `pending`. Other threads see them after a barrier."""
    k.intrinsic("llvm.nvvm.cp.async.wait.group", ir.VoidType(), llvm_type(i32)(pending))


def quick_exp2(k: GpuTracer, x: Value) -> Value:
    """Returns the hardware's 2^x, to two units in the last place. Results that would be subnormal are zero."""
    return Value(k.builder, k.intrinsic("llvm.nvvm.ex2.approx.ftz.f32", llvm_type(f32), x.ir), f32)
