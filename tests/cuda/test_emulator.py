"""The GPU emulator: it computes what a GPU would, and catches each mistake that is made here on purpose."""

from concurrent.futures import ThreadPoolExecutor
from operator import add

import ml_dtypes
import numpy as np
import pytest
from llvmlite import ir

from hotloop.abi.dtypes import DType
from hotloop.lang.gpu import Launch
from hotloop.lang.primitives import fma
from hotloop.lang.target import GPU_TARGETS
from hotloop.lang.values import f16, f32, f64, i32, u8, u32
from hotloop.lang.warps import await_copies, commit_copies, copy_async, load_fragments, mma, quick_exp2

from support.emulator import FORWARD, REVERSE, UNAVAILABLE, Emulated, Fault, Span

pytestmark = pytest.mark.skipif(bool(UNAVAILABLE), reason=str(UNAVAILABLE))

ORDERS = FORWARD, REVERSE, 1
THREADS = 64
NUMBERS = np.arange(1, 1025, dtype=np.int32)
FIRST_ADDRESS, APART = 0xD << 56, 1 << 32


class Sample:
    """A kernel from `body(k, source, result)`."""

    def __init__(self, body, element, threads):
        self.body, self.element, self.threads = body, element, threads

    def trace(self, k):
        k.use_threads(self.threads)
        self.body(k, k.input("source", self.element), k.output("result", self.element))


def build(body, element=i32, threads=THREADS):
    return Emulated(Sample(body, element, threads), GPU_TARGETS["sm_80"])


def run(kernel, source=NUMBERS, count=THREADS, *, tasks=1, grid=None, **options):
    result = np.zeros(count, source.dtype)
    memory = [
        Span(FIRST_ADDRESS + n * APART, array.nbytes, array.ctypes.data, array is result)
        for n, array in enumerate((source, result))
    ]
    counts = {Launch.ROWS: 1, Launch.MAX_ROWS: 1, Launch.CAPACITY: 1, Launch.BLOCK: 1, Launch.TASKS: tasks}
    parameters = [*(counts.get(name, 0) for name in Launch), *(span.address for span in memory)]
    kernel.launch(grid or tasks, kernel.threads, kernel.shared_bytes, parameters, memory, **options)
    return result


# Each of these is sound with no mistake, and gives thread t the number `source[t ^ 1]`.


def through_global(k, source, result, mistake):
    index = k.thread ^ 1
    offset = {"past the end": len(NUMBERS) - THREADS + 1, "before the start": -1}.get(mistake, 0)
    if mistake == "straddles the end":
        result[k.thread] = (source + (len(NUMBERS) - 1)).unaligned().load(2).view(f64).to(i32)
    if mistake == "misaligned":
        (result + 2).store(source.load(4))
    target = source if mistake == "read-only" else result
    target[k.thread + int(mistake == "stores past the end")] = source[index + offset]


def through_shared(k, source, result, mistake):
    shared = k.shared(i32, THREADS)
    with k.range(k.rows + 1):
        with k.when(k.thread != (5 if mistake == "unwritten" else -1)):
            index = {"one place": k.thread & ~1, "past the end": k.thread + 1}.get(mistake, k.thread)
            (shared.view(u8) + index * 4 + 2 * (mistake == "misaligned")).view(i32)[0] = source[k.thread]
        k.barrier()
        if mistake == "no barrier after writing":
            shared[k.thread] = 0
        result[k.thread] = shared[k.thread ^ 1]
        if mistake != "no barrier after reading":
            k.barrier()


def through_copies(k, source, result, mistake):
    shared, own = k.shared(i32, 8 * THREADS), k.thread * 4
    copy_async(k, shared + own + 2 * (mistake == "misaligned destination"), source + own)
    if mistake != "no commit":
        commit_copies(k)
    wild = source + (1 if mistake == "misaligned source" else 1 << 40)
    copy_async(k, shared + 4 * THREADS + own, wild, k.rows == (1 if mistake.endswith("source") else 0))
    commit_copies(k)
    if mistake == "overwritten":
        shared[own] = 0
    await_copies(k, 2 if mistake == "waits for too few" else 1)
    result[k.thread] = shared[own]  # A thread needs no barrier to see its own.
    if mistake != "no barrier":
        k.barrier()
    swapped = shared[k.thread ^ 1]
    await_copies(k, 0)
    result[k.thread] = swapped + shared[4 * THREADS + own]


def through_shuffle(k, source, result, mistake):
    value = source[k.thread]
    if mistake == "exits":
        k.exit_if(k.warp == 1)
    with k.when(k.lane != (7 if mistake == "lane left out" else -1)):
        result[k.thread] = k.exchange(value, 1)
    with k.when(k.thread < {"one warp's barrier": 32, "some lanes' barrier": 40}.get(mistake, THREADS)):
        k.barrier()
    result[k.thread] += 0 if mistake != "divides by zero" else value // (value - 3)
    k.barrier()


def through_atomics(k, source, result, mistake):
    total = k.shared(i32, 1)
    if mistake != "not cleared":
        with k.alone():
            total[0] = 0
    if mistake != "no barrier after clearing":
        k.barrier()
    total.atomic_add(source[k.thread])
    if mistake != "no barrier after adding":
        k.barrier()
    result[k.thread] = total[0] - int(NUMBERS[:THREADS].sum()) + source[k.thread ^ 1]


def through_fragments(k, source, result, mistake):
    shared = k.shared(i32, 4 * THREADS)
    (shared + k.thread * 4).store((source + k.thread * 4).load(4))
    if mistake != "no barrier":
        k.barrier()
    row = shared + k.thread * 4 + {"misaligned": 2, "past the end": 4}.get(mistake, 0)
    with k.when(k.lane < (16 if mistake == "half loads" else 32)):
        fragments = load_fragments(k, row)
        with k.when(k.lane < (16 if mistake == "half multiplies" else 32)):
            zeros = [k.constant(u32, 0)] * 2
            product = mma(k, fragments, zeros, [source[k.thread ^ 1].to(f32)] * 4, DType.F16)
            result[k.thread] = product[0].to(i32)
    if mistake == "overwritten":
        shared[k.thread * 4] = 0


MISTAKES = {
    through_global: {
        "past the end": "thread 62: out-of-bounds read of 4 bytes at global address 0xd00000000001000",
        "before the start": "thread 1: out-of-bounds read .* byte -4 of the nearest span",
        "straddles the end": "out-of-bounds read of 8 bytes",
        "stores past the end": "thread 63: out-of-bounds write of 4 bytes at global address 0xd00000100000100",
        "read-only": "write to read-only memory",
        "misaligned": "misaligned access: global address 0xd00000100000008 is no multiple of 16",
    },
    through_shared: {
        "past the end": "thread 63: out-of-bounds access of 4 bytes at shared address 0x100",
        "misaligned": "misaligned access: shared .* no multiple of 4",
        "unwritten": "thread 4: unwritten memory: read of shared address 0x14",
        "one place": "race: write .* after a write by thread",
        "no barrier after writing": "race: write .* after a read by thread",
        "no barrier after reading": "race: read .* after a write by thread",
    },
    through_copies: {
        "misaligned destination": "misaligned access: shared .* no multiple of 16",
        "misaligned source": "misaligned access: global .* no multiple of 16",
        "wild source": "out-of-bounds read of 16 bytes",
        "no commit": "unawaited copy: read",
        "waits for too few": "unawaited copy: read",
        "overwritten": "unawaited copy: write",
        "no barrier": "race: read .* after a write by thread|unwritten memory",
    },
    through_shuffle: {
        "lane left out": "divergent warp-wide operation",
        "one warp's barrier": "divergent barrier: this thread is at line .*, and another is at line",
        "some lanes' barrier": "divergent barrier",
        "exits": "divergent barrier: .* has exited",
        "divides by zero": "thread 2: division by zero",
    },
    through_atomics: {
        "not cleared": "unwritten memory: atomic update",
        "no barrier after clearing": "race: atomic update .* after a write by thread 0|unwritten memory",
        "no barrier after adding": "race: atomic update .* after a read",
    },
    through_fragments: {
        "no barrier": "race: read .* after a write",
        "overwritten": "race: write .* after a read by ldmatrix",
        "misaligned": "misaligned access: shared .* no multiple of 16",
        "past the end": "thread 63: out-of-bounds access of 16 bytes",
        "half loads": "divergent warp-wide operation(.|\n)*ldmatrix",
        "half multiplies": "divergent warp-wide operation(.|\n)*mma",
    },
}


def with_mistake(body, mistake):
    return build(lambda k, source, result: body(k, source, result, mistake))


@pytest.mark.parametrize("body", MISTAKES)
def test_sound_kernels_pass_in_every_order(body):
    kernel = with_mistake(body, "")
    for order in ORDERS:
        assert (run(kernel, tasks=3, grid=2, order=order) == NUMBERS[np.arange(THREADS) ^ 1]).all()


@pytest.mark.parametrize(("body", "mistake"), [(body, mistake) for body in MISTAKES for mistake in MISTAKES[body]])
def test_a_mistake_is_caught_in_every_order(body, mistake):
    kernel = with_mistake(body, mistake)
    for order in ORDERS:
        with pytest.raises(Fault, match=f"^kernel sample, block 0, .*({MISTAKES[body][mistake]})"):
            run(kernel, order=order)


def test_a_block_sees_nothing_of_the_one_before():
    def body(k, source, result):
        shared = k.shared(i32, THREADS)
        with k.when(k.program_id == 0):
            shared[k.thread] = 1
        k.barrier()
        result[k.thread] = shared[k.thread ^ 1]

    with pytest.raises(Fault, match="block 1, thread 0: unwritten memory"):
        run(build(body), tasks=2)


def test_copies_left_in_flight_trouble_no_later_block_or_launch():
    def body(k, source, result):
        copy_async(k, k.shared(i32, 4 * THREADS) + k.thread * 4, source + k.thread * 4)
        result[k.thread] = 1

    kernel = build(body)
    with pytest.raises(Fault, match="out-of-bounds write"):
        run(kernel, count=THREADS - 1)
    assert run(kernel, tasks=2).all()


def test_neighbouring_bytes_are_no_race():
    def body(k, source, result):
        shared = k.shared(u8, THREADS)
        shared[k.thread] = k.thread
        k.barrier()
        result[k.thread] = shared.view(i32)[k.thread >> 2]

    assert (run(build(body))[::4].copy().view(np.uint8) == np.arange(THREADS)).all()


def test_odd_vectors_are_checked_to_their_last_byte():
    def body(k, source, result):
        shared = (k.shared(u8, 48) + 16).unaligned()
        with k.alone():
            shared.store(source.view(u8).unaligned().load(23))
        k.barrier()
        result.view(u8).unaligned().store(shared.load(23))
        with k.when(k.program_id == 1):
            result[0] = shared.load(24)[23]

    kernel = build(body)
    assert run(kernel, count=6).tolist() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(Fault, match="block 1, thread 0: unwritten memory: read of shared address 0x27"):
        run(kernel, count=6, tasks=2)


def test_an_intrinsic_that_it_lacks_is_refused():
    def body(k, source, result):
        k.intrinsic("llvm.nvvm.membar.gl", ir.VoidType())

    with pytest.raises(NotImplementedError, match="membar"):
        build(body)


def test_order_moves_lanes_warps_and_blocks_and_so_shows_races_in_global_memory():
    def body(k, source, result):
        result[result.atomic_add(1) + 1] = k.program_id * THREADS + k.thread

    kernel, count = build(body), 5 * THREADS
    forward, reverse, shuffled, again, other = (
        run(kernel, count=count + 1, tasks=5, order=order)[1:].tolist() for order in (FORWARD, REVERSE, 1, 1, 2)
    )
    assert forward == reverse[::-1] == sorted(shuffled) == list(range(count))
    assert forward != shuffled == again != other


@pytest.mark.parametrize("with_barrier", [False, True])
def test_an_endless_loop_is_a_fault(with_barrier):
    def body(k, source, result):
        with k.forever() as leave_if:
            leave_if(source.atomic_load() == 0)
            if with_barrier:
                k.barrier()

    with pytest.raises(Fault, match="endless loop"):
        run(build(body), most_turns=100_000)


def test_a_launch_must_fit_the_kernel():
    kernel, parameters = with_mistake(through_shared, ""), [0] * (len(Launch) + 2)
    for launch in (0, THREADS, 0, parameters), (1, 32, 0, parameters), (1, THREADS, 0, parameters[1:]):
        with pytest.raises(Fault, match="invalid launch"):
            kernel.launch(*launch, [])


def test_the_largest_blocks_run_from_any_thread():
    def body(k, source, result):
        result[k.thread] = k.across(add, source[k.thread])

    kernel = build(body, threads=1024)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda seed: run(kernel, NUMBERS * seed, 1024, tasks=4, order=seed), range(12))
        assert all((result == NUMBERS.sum() * seed).all() for seed, result in enumerate(results))


# CuTe's layouts, from CUTLASS's mma_traits_sm80.hpp and copy_traits_sm75.hpp: shapes and strides of lanes, then of
# their values. They index A (M x K), B (N x K) and C (M x N) with the first dimension fastest, and ldmatrix's bits.
CUTE_A = ((4, 8), (32, 1)), ((2, 2, 2), (16, 8, 128))
CUTE_B = ((4, 8), (16, 1)), ((2, 2), (8, 64))
CUTE_C = ((4, 8), (32, 1)), ((2, 2), (16, 8))
CUTE_ROWS = ((32,), (128,)), ((128,), (1,))
CUTE_LOADED = ((32,), (32,)), ((32, 4), (1, 1024))
CUTE_TRANSPOSED = ((4, 8), (256, 16)), ((16, 2, 4), (1, 128, 1024))


def places(layout):
    """By lane and value."""
    lanes, values = (
        np.dot(strides, np.unravel_index(np.arange(np.prod(shape)), shape, order="F")) for shape, strides in layout
    )
    return lanes[:, None] + values


def fragments(matrix, layout):
    return matrix.ravel("F")[places(layout)].view(np.uint32)


def multiplied(a, b, c, dtype, registers_of_a=(0, 1, 2, 3)):
    def body(k, source, result):
        words = [source[k.lane * 10 + n] for n in range(10)]
        sums = mma(k, [words[n] for n in registers_of_a], words[4:6], [word.view(f32) for word in words[6:]], dtype)
        for n, value in enumerate(sums):
            result[k.lane * 4 + n] = value.view(u32)

    source = np.hstack([fragments(a, CUTE_A), fragments(b, CUTE_B), fragments(c, CUTE_C)])
    return run(build(body, u32, 32), source, 128, order=1).reshape(32, 4)


@pytest.mark.parametrize(("dtype", "stored"), [(DType.F16, np.float16), (DType.BF16, ml_dtypes.bfloat16)])
def test_mma_has_cutlass_s_layouts_and_a_wrong_fragment_shows(dtype, stored):
    # Products of these need more bits than the factors have, and their sums are exact in float32.
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-255, 256, shape).astype(np.float32) for shape in ((16, 16), (8, 16), (16, 8)))
    operands, expected = (a.astype(stored), b.astype(stored), c), fragments(a @ b.T + c, CUTE_C)
    assert (multiplied(*operands, dtype) == expected).all()
    assert (multiplied(*operands, dtype, registers_of_a=(0, 2, 1, 3)) != expected).all()


@pytest.mark.parametrize(("transposed", "layout"), [(False, CUTE_LOADED), (True, CUTE_TRANSPOSED)])
def test_ldmatrix_has_cutlass_s_layouts(transposed, layout):
    def body(k, source, result):
        row = k.shared(u32, 128) + (k.lane * 5 & 31) * 4  # Rows may lie anywhere.
        row.store((source + k.lane * 4).load(4))
        k.barrier()
        for n, value in enumerate(load_fragments(k, row, transposed)):
            result[k.lane * 4 + n] = value

    bits = np.random.default_rng(0).integers(0, 2, 4096, np.uint8)
    source, expected = (np.packbits(bits[places(each)], bitorder="little").view("u4") for each in (CUTE_ROWS, layout))
    assert (run(build(body, u32, 32), source, 128, order=1) == expected).all()


def test_exp2_is_accurate_and_flushes_subnormals():
    def body(k, source, result):
        result[k.thread] = quick_exp2(k, source[k.thread])

    special = {-np.inf: 0, -1e30: 0, -126.01: 0, -126: 2.0**-126, 0: 1, 128: np.inf, np.inf: np.inf, np.nan: np.nan}
    ordinary = np.linspace(-125, 127.9, 1024 - len(special), dtype=np.float32)
    result = run(build(body, f32, 1024), np.array([*special, *ordinary], np.float32), 1024)
    np.testing.assert_array_equal(result[: len(special)], list(special.values()))
    np.testing.assert_array_max_ulp(result[len(special) :], np.exp2(ordinary.astype(float)).astype(np.float32), 1)


@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_halves_are_rounded_once(lanes):
    def body(k, source, result):
        a, b, c = ((source + n * 256 + k.thread * lanes).load(lanes) for n in range(3))
        through_doubles = (a.to(f64) * b.to(f64) + c.to(f64)).to(f16)
        for n, value in enumerate((fma(k, a, b, c), through_doubles, a * b + c)):
            (result + n * 256 + k.thread * lanes).store(value)

    a, b, c = source = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float16)
    source[:, :2] = [[3, 3], [683, 685], [2.0**-24, -(2.0**-24)]]  # Float32 would round these sums to ties.
    once = (a.astype(float) * b + c).astype(np.float16)
    assert once[:2].tolist() == [2050, 2054]
    result = run(build(body, f16, 256 // lanes), source, 768).reshape(3, 256)
    np.testing.assert_array_equal(result, [once, once, a * b + c])
