"""Provides the few operations whose instructions differ by target. Each integer product also has a plain form."""

import time
from collections.abc import Sequence

from llvmlite import ir

from hotloop.abi.dtypes import DType
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import (
    Operand,
    Pointer,
    Type,
    Value,
    boolean,
    coerce,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    llvm_type,
    u16,
    u32,
)
from hotloop.lang.vectors import absolute, clamp, concatenate, halves, where

HALF_MAX = 65504.0


def _intrinsic(k: Tracer, name: str, result: Type, *operands: Value) -> Value:
    return Value(k.builder, k.intrinsic(name, llvm_type(result), *(operand.ir for operand in operands)), result)


def _suffix(type: Type) -> str:
    return (f"v{type.lanes}" if type.lanes > 1 else "") + f"f{type.bits}"


def fma(k: Tracer, left: Value, right: Operand, addend: Operand) -> Value:
    """Returns left * right + addend, rounded once where the target can."""
    if not k.target.fma:
        return left * right + addend
    type = max((v.type for v in (left, right, addend) if isinstance(v, Value)), key=lambda type: type.lanes)
    operands = [coerce(k.builder, type, operand) for operand in (left, right, addend)]
    return _intrinsic(k, f"llvm.fma.{_suffix(type)}", type, *operands)


def sqrt(k: Tracer, value: Value) -> Value:
    return _intrinsic(k, f"llvm.sqrt.{_suffix(value.type)}", value.type, value)


def trailing_zeros(k: Tracer, bits: Value) -> Value:
    """Returns the number of the lowest bit that is set, in a scalar that is not zero."""
    return _intrinsic(k, f"llvm.cttz.i{bits.type.bits}", bits.type, bits, k.constant(boolean, 1))


def from_half(k: Tracer, bits: Value) -> Value:
    """Converts float16, given as u16, to float32."""
    if k.target.f16:
        return bits.view(f16).to(f32)
    wide = bits.to(u32)
    magnitude = wide & 0x7FFF
    normal = ((magnitude << 13) + where(magnitude >= 0x7C00, k.constant(u32, 224 << 23), 112 << 23)).view(f32)
    value = where(magnitude < 0x400, magnitude.view(i32).to(f32) * 2.0**-24, normal)
    return (value.view(u32) | (wide & 0x8000) << 16).view(f32)


def to_half(k: Tracer, value: Value) -> Value:
    """Converts float32 to float16, as u16. Ties go to even, and what is too large saturates."""
    value = clamp(value, -HALF_MAX, HALF_MAX)
    if k.target.f16:
        return value.to(f16).view(u16)
    magnitude = absolute(value)
    bits = magnitude.view(u32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Next to 0.5, float32 steps by 2^-24, the unit of subnormal halves: the addition does the rounding.
    subnormal = (magnitude + 0.5).view(u32) & 0x7FF
    half = where(magnitude != magnitude, 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return (half | value.view(u32) >> 16 & 0x8000).to(u16)


def to_bfloat(value: Value) -> Value:
    """Converts float32 to bfloat16, as u16. Ties go to even."""
    bits = value.view(u32)
    return where(value != value, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(u16)


def storage_type(dtype: DType) -> Type:
    return u32 if dtype is DType.F32 else u16


def widen(k: Tracer, bits: Value, dtype: DType) -> Value:
    """Converts stored floats, loaded as `storage_type(dtype)`, to float32."""
    if dtype is DType.F16:
        return from_half(k, bits)
    return (bits.to(u32) << 16 if dtype is DType.BF16 else bits).view(f32)


def _summed_pairs(left: Value, right: Value, result: Type) -> Value:
    products = left.to(result) * right.to(result)
    return products.shuffle(range(0, left.type.lanes, 2)) + products.shuffle(range(1, left.type.lanes, 2))


def _has_vnni(k: Tracer) -> bool:
    """Tells if the target has either encoding of VNNI, for which LLVM has one name."""
    return k.target.has("avx512vnni") or k.target.has("avxvnni")


def add_byte_quads(k: Tracer, sums: Value, weights: Value, signed: Value) -> Value:
    """Adds four neighbouring products to each i32 lane of `sums`. The weights are u8 on x86, and i8 on Arm."""
    if _has_vnni(k):
        return _intrinsic(k, f"llvm.x86.avx512.vpdpbusd.{8 * sums.type.size}", sums.type, sums, weights, signed)
    if k.target.has("dotprod"):
        return _intrinsic(k, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, signed)
    left, right = weights.view(u16 if weights.type.kind == "uint" else i16), signed.view(i16)
    even = dot_word_pairs(k, (left << 8 >> 8).view(i16), right << 8 >> 8)
    return sums + even + dot_word_pairs(k, (left >> 8).view(i16), right >> 8)


def add_byte_matrices(k: Tracer, sums: Value, left: Value, right: Value) -> Value:
    """Adds to a 2 x 2 matrix the dot product of each half of `left` with each half of `right`. Both are sixteen i8."""
    if k.target.has("i8mm"):
        return _intrinsic(k, "llvm.aarch64.neon.smmla.v4i32.v16i8", sums.type, sums, left, right)
    for quad in 0, 1:
        tokens = left.view(i32).shuffle([quad, quad, quad + 2, quad + 2])
        sums = add_byte_quads(k, sums, right.view(i32).shuffle([quad, quad + 2] * 2).view(i8), tokens.view(i8))
    return sums


def add_word_pairs(k: Tracer, sums: Value, left: Value, right: Value) -> Value:
    """Adds two neighbouring i16 x i16 products to each i32 lane of `sums`."""
    if _has_vnni(k):
        return _intrinsic(k, f"llvm.x86.avx512.vpdpwssd.{8 * sums.type.size}", sums.type, sums, left, right)
    return sums + dot_word_pairs(k, left, right)


def dot_byte_pairs(k: Tracer, unsigned: Value, signed: Value) -> Value:
    """Adds two neighbouring u8 x i8 products in each i16 lane. Their sum must fit it."""
    if k.target.has("avx512bw") and signed.type.size == 64:
        return _intrinsic(k, "llvm.x86.avx512.pmaddubs.w.512", i16[32], unsigned, signed)
    if k.target.has("avx2") and signed.type.size == 32:
        return _intrinsic(k, "llvm.x86.avx2.pmadd.ub.sw", i16[16], unsigned, signed)
    return _summed_pairs(unsigned, signed, i16)


def dot_word_pairs(k: Tracer, left: Value, right: Value) -> Value:
    """Adds two neighbouring i16 x i16 products in each i32 lane."""
    if k.target.has("avx512bw") and left.type.size == 64:
        return _intrinsic(k, "llvm.x86.avx512.pmaddw.d.512", i32[16], left, right)
    if left.type.size > 32:
        return concatenate([dot_word_pairs(k, *pair) for pair in zip(halves(left), halves(right), strict=True)])
    if k.target.has("avx2") and left.type.size == 32:
        return _intrinsic(k, "llvm.x86.avx2.pmadd.wd", i32[8], left, right)
    if k.target.arch == "x86_64" and left.type.size == 16:
        return _intrinsic(k, "llvm.x86.sse2.pmadd.wd", i32[4], left, right)
    return _summed_pairs(left, right, i32)


def can_shuffle_bytes(k: Tracer) -> bool:
    return k.target.has("avx2") or k.target.arch == "aarch64"


def shuffle_bytes(k: Tracer, table: Sequence[int], indices: Value) -> Value:
    """Looks up each byte in a table of sixteen."""
    type = indices.type
    if type.size > (64 if k.target.has("avx512bw") else 32 if k.target.has("avx2") else 16):
        return concatenate([shuffle_bytes(k, table, half) for half in halves(indices)])
    x86 = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[type.size]
    name = "llvm.aarch64.neon.tbl1.v16i8" if k.target.arch == "aarch64" else f"llvm.x86.{x86}"
    return _intrinsic(k, name, type, k.constant(type, [*table] * (type.size // 16)), indices)


def gather(k: Tracer, table: Pointer, indices: Pointer, lanes: int) -> Value:
    """Looks up so many consecutive indices in a table of u32. AVX2's own instruction is slower than single loads."""
    type = u32[lanes]
    if lanes == 16 and k.target.has("avx512f"):
        operands = k.constant(type, 0).ir, table.ir, indices.load(lanes).to(i32).ir, k.constant(boolean[lanes], 1).ir
        loaded = k.intrinsic("llvm.x86.avx512.mask.gather.dpi.512", llvm_type(type), *operands, llvm_type(i32)(4))
        return Value(k.builder, loaded, type)
    return concatenate([table[indices[lane]] for lane in range(lanes)])


def pin(k: Tracer, value: Value) -> Value:
    """Holds a register in place. Else LLVM reorders a tile's integer sums into trees, which spill."""
    register = {"x86_64": "v", "aarch64": "w"}.get(k.target.arch)
    if not register:
        return value
    if value.type.size > (64 if k.target.has("avx512f") else 32):
        return concatenate([pin(k, half) for half in halves(value)])
    kind = ir.FunctionType(llvm_type(value.type), [llvm_type(value.type)])
    return Value(k.builder, k.builder.asm(kind, "", f"={register},0", [value.ir], side_effect=True), value.type)


def prefetch(k: Tracer, pointer: Pointer) -> None:
    """Starts loading a line into the second-level cache, which can await more than the first. Any address is safe."""
    read, locality, data = (llvm_type(i32)(number) for number in (0, 2, 1))
    k.intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer.ir, read, locality, data)


def monotonic(k: Tracer, clock_gettime: Value) -> Value:
    """Reads the monotonic clock in nanoseconds, through the C function at that address."""
    moment = k.stack(i64, 2)
    k.call(clock_gettime, k.constant(i32, time.CLOCK_MONOTONIC), moment)
    return moment[0] * 1_000_000_000 + moment[1]


def pause(k: Tracer) -> None:
    """Tells the processor that this is a spin loop."""
    if k.target.arch == "x86_64":
        k.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif k.target.arch == "aarch64":
        k.intrinsic("llvm.aarch64.hint", ir.VoidType(), llvm_type(i32)(1))
