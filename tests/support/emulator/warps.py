"""Warp-wide operations, with the layouts that the PTX ISA gives for mma.m16n8k16 and ldmatrix.

Those with four results return the address of them.
"""

from hotloop.abi.dtypes import DType
from hotloop.lang.gpu import WARP
from hotloop.lang.primitives import fma, widen
from hotloop.lang.values import f16, f32, i32, i64, u16, u32

from support.emulator.memory import shared_offset, stamp
from support.emulator.routines import routine
from support.emulator.state import WHOLE_WARP, Trap
from support.emulator.threads import await_warp, exchange_area, leads_warp

_M, _N, _K = 16, 8, 16
_ROW_BYTES = 16  # of ldmatrix


def _lane(k):
    return k.state.thread & WARP - 1


def _place_in_group(k):
    """The ISA's groupID and threadID_in_group."""
    return _lane(k) >> 2, _lane(k) & 3


@routine(i32, i64, i32, i32, i32, i32)
def shuffle_butterfly(k, site, members, value, distance, clamp):
    k.trap_if((members != -1) | (clamp != WARP - 1), Trap.PARTIAL_SHUFFLE, site)
    values = exchange_area(k).view(i32)
    values[_lane(k)] = value
    await_warp(k, site)
    return values[_lane(k) ^ distance & WARP - 1]


@routine(i64, i64, i64)
def load_matrices(k, site, address, *, transposed):
    """Lane 8m + r supplies row r of matrix m. Since other lanes receive it, it needs a barrier even from its writer."""
    offset = shared_offset(k, site, address, _ROW_BYTES, _ROW_BYTES)
    stamp(k, site, offset, _ROW_BYTES, Trap.SHARED_READ, WHOLE_WARP)
    rows = exchange_area(k).view(u16)
    (rows + _lane(k) * 8).store((k.state.shared + offset).view(u16).load(8))
    await_warp(k, site)
    group, member = _place_in_group(k)
    for matrix in range(4):
        if transposed:
            low, high = (rows[matrix * 64 + (2 * member + half) * 8 + group].to(u32) for half in range(2))
            k.state.returned[matrix] = low | high << 16
        else:
            k.state.returned[matrix] = (rows + matrix * 64 + group * 8 + 2 * member).view(u32)[0]
    return k.state.returned.address


def _accumulate(k, a, b, c):
    rows_of_b = [(b + inner * _N).load(_N) for inner in range(_K)]
    with k.range(_M) as row:
        sums = (c + row * _N).load(_N)
        for inner, factors in enumerate(rows_of_b):
            sums = fma(k, factors, a[row * _K + inner], sums)
        (c + row * _N).store(sums)


def _multiply(k, site, registers, dtype):
    a = exchange_area(k).view(f32)
    b, c = a + _M * _K, a + _M * _K + _K * _N
    group, member = _place_in_group(k)
    elements = [pair[half] for pair in (widen(k, word.view(u16), dtype) for word in registers[:6]) for half in range(2)]
    for i, element in enumerate(elements[:8]):
        row, column = group + (0 if i in (0, 1, 4, 5) else 8), 2 * member + (i & 1) + (0 if i < 4 else 8)
        a[row * _K + column] = element
    for i, element in enumerate(elements[8:]):
        row, column = 2 * member + (i & 1) + (0 if i < 2 else 8), group
        b[row * _N + column] = element
    places = [(group + (0 if i < 2 else 8)) * _N + 2 * member + (i & 1) for i in range(4)]
    for place, element in zip(places, registers[6:], strict=True):
        c[place] = element
    await_warp(k, site)
    with k.when(leads_warp(k)):
        _accumulate(k, a, b, c)
    for i, place in enumerate(places):
        k.state.returned[i] = c[place].view(u32)
    return k.state.returned.address


@routine(i64, i64, *[f16[2]] * 6, *[f32] * 4)
def multiply_f16(k, site, *registers):
    return _multiply(k, site, registers, DType.F16)


@routine(i64, i64, *[i32] * 6, *[f32] * 4)
def multiply_bf16(k, site, *registers):
    return _multiply(k, site, registers, DType.BF16)
