from dataclasses import replace

import numpy as np
import pytest

from hotloop.device.cpu.device import CpuDevice
from hotloop.kernels.cpu.products import product_for
from hotloop.kernels.cpu.tiling import Tiling, choose_tiling
from hotloop.kernels.epilogue import PRODUCT, Apply, Leaf
from hotloop.kernels.formats import Q4, Q8, Q16, ROTATED_Q4, Floats, Matrix, rotation_size
from hotloop.kernels.rows import FLOAT_ROWS

from support.definitions import decode_rows, expression, quantize_rows, rotation_matrix, unpack
from support.harness import BF16, F16, F32, download, encode_rows, pack_matrix, upload
from support.matmuls import EPSILON, activations, multiply
from support.suites import on_targets, quick
from support.targets import OTHER_TARGETS


def seen(x, format):
    return x.astype(np.float64) if isinstance(format, Floats) else quantize_rows(x)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("format", [Q4, Q8, BF16, F16, F32], ids=str)
def test_matches_numpy(device, format, seed):
    random = np.random.default_rng([seed, format.block_bytes])
    outputs, inputs = int(random.integers(1, 200)), int(random.integers(1, 1400))
    matrix, buffer, held = pack_matrix(device, random.normal(size=(outputs, inputs)), format)
    x = activations(random, int(random.integers(8, 300) if seed else 7), inputs)
    (result,) = multiply(device, matrix, [buffer], x)
    # Each addition rounds once, and each term at most twice more.
    additions = inputs if isinstance(format, Floats) else matrix.blocks
    bound = (additions + 3) * EPSILON * (np.abs(seen(x, format)) @ np.abs(held).T)
    assert (np.abs(result - seen(x, format) @ held.T) <= bound).all()


@on_targets("shape", [(70, 70, 1), (150, 1280, 3), (33, 1130, 13), (200, 320, 300)], (150, 1280, 3))
def test_a_rotated_product_is_exact_but_for_its_scales(device, shape):
    (outputs, inputs, rows), random = shape, np.random.default_rng(shape)
    values, x = random.normal(size=(outputs, inputs)), activations(random, rows + 1, inputs)[-rows:]
    matrix, buffer, held = pack_matrix(device, values, ROTATED_Q4)
    assert np.square(held - values).mean() < 0.0074  # which plain rounding to 4 bits in groups of 32 gives

    format, encoded = encode_rows(device, x, ROTATED_Q4)
    seen = decode_rows(download(device, encoded), format, rows)
    rotated = x @ rotation_matrix(inputs, rotation_size(inputs))
    assert (np.abs(seen - rotated) <= 0.5001 / 127 * np.abs(rotated).max(1, keepdims=True)).all()
    expected = seen @ unpack(download(device, buffer), matrix)[:outputs].T
    np.testing.assert_allclose(multiply(device, matrix, [buffer], x)[0], expected, rtol=4 * EPSILON, atol=1e-9)


@on_targets("shape", [(70, 70, 1), (150, 1280, 3), (33, 1130, 13), (200, 320, 300)], (70, 70, 1))
def test_a_q16_product_is_exact_but_for_its_scales(device, shape):
    (outputs, inputs, rows), random = shape, np.random.default_rng(shape)
    values, x = random.normal(size=(outputs, inputs)), activations(random, rows + 1, inputs)[-rows:]
    # The largest sums come from rows that are parallel, and the largest words from rows with one number in them.
    values[0], values[1], values[2] = x[0], -x[-1], np.roll(x[-1], 2)
    matrix, buffer, held = pack_matrix(device, values, Q16)
    format, encoded = encode_rows(device, x, Q16)
    seen = decode_rows(download(device, encoded), format, rows)[:, :inputs]
    for rounded, exact in (held, values), (seen, x):
        assert (np.abs(rounded - exact) <= 0.51 / 16000 * np.linalg.norm(exact, axis=1, keepdims=True)).all()
    np.testing.assert_allclose(multiply(device, matrix, [buffer], x)[0], seen @ held.T, rtol=4 * EPSILON, atol=1e-9)


@on_targets("rows", [1, 8])
def test_the_largest_rotated_sums_do_not_saturate(device, rows):
    """One input rotates into 127 everywhere, and every weight is -8 times the largest scale of either sign."""
    matrix, x = Matrix(64, 256, ROTATED_Q4), np.outer(np.resize([1, -1], rows), np.eye(256)[0])
    scales = np.resize(np.int8([15, -15]), 128)
    weights = upload(
        device, np.tile(np.frombuffer(scales.tobytes() + bytes(2048) + np.ones(16, "f").tobytes(), "B"), 4)
    )
    expected = (x @ rotation_matrix(256, 256)).sum(1, keepdims=True) * -8.0 * scales[:64]
    np.testing.assert_allclose(multiply(device, matrix, [weights], x)[0], expected, rtol=4 * EPSILON)


@pytest.mark.parametrize("format", quick([ROTATED_Q4, Q4, Q8, Q16], ROTATED_Q4, Q4), ids=str)
@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: target.name)
def test_other_targets_tiles_give_the_same_bits(cpu, kernels, target, format):
    random = np.random.default_rng(4)
    values, x = random.normal(size=(70, 100)), activations(random, 23, 100)
    matrix, buffer, _ = pack_matrix(cpu, values, format)
    (expected,) = multiply(cpu, matrix, [buffer], x)
    with CpuDevice(kernels, target, threads=2) as other:
        weights = [upload(other, download(cpu, buffer))]
        for rows in 1, 7, 23:
            np.testing.assert_array_equal(multiply(other, matrix, weights, x[:rows])[0], expected[:rows])


@pytest.mark.parametrize("format", [Q4, Q8], ids=str)
def test_extreme_quants_do_not_saturate(device, format):
    signs = np.array([np.ones(64), -np.ones(64), np.resize([1, 1, -1, -1], 64), np.resize([1, -1], 64)])
    values = np.vstack([signs, signs * np.where(np.arange(64) % 32, -1, 1)])
    matrix, buffer, held = pack_matrix(device, values, format)
    np.testing.assert_allclose(multiply(device, matrix, [buffer], signs)[0], signs @ held.T, atol=1e-4)


@on_targets("format", [ROTATED_Q4, Q4, Q8, Q16, BF16], BF16)
def test_tiling_and_neighbours_change_no_bit(device, format):
    random = np.random.default_rng(5)
    matrix, buffer, _ = pack_matrix(device, random.normal(size=(150, 333)), format)
    x = activations(random, 23, 333)
    tilings = [Tiling(5, 32, ((2, 1), (1, 2))), Tiling(16, 64, ((3, 2), (1, 2)), 4), Tiling(9, 32, ((1, 1),), 100)]
    (expected,) = multiply(device, matrix, [buffer], x)
    for tiling in tilings:
        np.testing.assert_array_equal(multiply(device, matrix, [buffer], x, tiling)[0], expected)
    np.testing.assert_array_equal(multiply(device, matrix, [buffer], x[4:5], tilings[0])[0], expected[4:5])


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_epilogue_with_a_gated_pair_bias_scale_and_residual(device, activation):
    random = np.random.default_rng(6)
    (matrix, gate, gates), (_, up, ups) = (pack_matrix(device, random.normal(size=(77, 50)) / 7, Q8) for _ in range(2))
    x, bias, residual = (random.normal(size=shape).astype(np.float32) for shape in ((5, 50), 77, (5, 77)))
    gated = Apply("multiply", (Apply(activation, (Apply("add", (PRODUCT, Leaf("vector"))),)), Leaf("product", 1)))
    tree = Apply("add", (Apply("scale", (gated,), 0.25), Leaf("operand")))
    formats = FLOAT_ROWS, product_for(Matrix(1, 77, Q4), device.properties.target).rows
    tiling = Tiling(4, 64, ((1, 2),))
    floats, quantized = multiply(device, matrix, [gate, up], x, tiling, tree, formats, vector0=bias, operand0=residual)
    terms = {"product": [quantize_rows(x) @ w.T for w in (gates, ups)], "vector": [bias], "operand": [residual]}
    np.testing.assert_allclose(floats, expression(tree, terms), atol=2e-6)
    np.testing.assert_array_equal(quantized, quantize_rows(floats))


@pytest.mark.parametrize("format", [Q8, Q16, ROTATED_Q4], ids=str)
def test_nan_in_a_row_reaches_that_row_alone(device, format):
    matrix, buffer, _ = pack_matrix(device, np.ones((16, 64)), format)
    x = np.ones((2, 64), np.float32)
    x[0, 3] = np.nan
    matrix = replace(matrix, out_features=32)  # no padding, which NaN would reach too
    (result,) = multiply(device, matrix, [buffer], x, Tiling(2, 32, ((1, 2),)))
    assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


@pytest.mark.parametrize("shape", [(4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336), (2048, 2048)])
def test_64_cores_each_get_a_task(cpu, shape):
    matrix, many = Matrix(*shape, Q4), replace(cpu.properties, threads=64)
    for rows in 1, 16, 512:
        tiling = choose_tiling(matrix, rows, many)
        assert tiling.tasks(matrix) * -(-rows // tiling.rows) >= 64


def test_tiling_follows_the_shape_and_the_device(cpu):
    matrix, many = Matrix(960, 2560, Q4), replace(cpu.properties, threads=32)
    assert not choose_tiling(matrix, 1, cpu.properties).staged_blocks
    assert choose_tiling(matrix, 1, many).tasks(matrix) > choose_tiling(matrix, 1, cpu.properties).tasks(matrix)
    assert choose_tiling(matrix, 512, many).rows < choose_tiling(matrix, 512, cpu.properties).rows
    small, large = (choose_tiling(matrix, 512, replace(many, fast_memory=size)) for size in (32768, 131072))
    assert 0 < small.staged_blocks < large.staged_blocks
