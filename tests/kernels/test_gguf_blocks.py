"""Stored quantised formats on the kernels. GGML's are checked against the `gguf` library's decoding."""

import gguf
import numpy as np
import pytest

from hotloop.device.cpu.device import CpuDevice
from hotloop.kernels.formats import MXFP4, Matrix
from hotloop.kernels.rows import FLOAT_ROWS
from hotloop.kernels.rowwise import Embed
from hotloop.weights.quant.ggml import KEPT_FORMATS, repack

from support.definitions import decode_rows, quantize_rows
from support.gguf_blocks import FORMATS, HALVES, OTHER_FORMATS, packed, random_rows
from support.harness import download, encode_rows, run_rows, upload
from support.matmuls import EPSILON, activations, multiply
from support.suites import on_targets, quick
from support.targets import OTHER_TARGETS


def check_products(device, matrix, buffer, values, x):
    (result,), (format, encoded) = multiply(device, matrix, [buffer], x), encode_rows(device, x, matrix.format)
    seen = quantize_rows(x)
    if format.bounded:  # A group's steps are coarser, by at most a factor of four.
        seen, largest = decode_rows(download(device, encoded), format, len(x)), np.abs(x).reshape(-1, 32).max(1)
        assert (np.abs(seen - x).reshape(-1, 32).max(1) <= largest * 4.001 / 254).all()
    # With an offset, a weight is the difference of two terms that may each be as large as any in its run.
    sizes = np.abs(values).max(1, keepdims=True) * 2 + 0 * values if matrix.format.offset else np.abs(values)
    bound = (2 * matrix.blocks + 4) * EPSILON * (np.abs(seen) @ sizes.T)
    assert (np.abs(result - seen @ values.T) <= bound).all()
    return result


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_keeps_its_value(cpu, name):
    inputs = 768 if name in KEPT_FORMATS else 608  # which ends within a run and a span
    matrix, buffer, values = packed(cpu, name, 70, inputs)
    indices = upload(cpu, np.int32(range(70)))
    (rows,) = run_rows(cpu, Embed(matrix, (FLOAT_ROWS,)), 70, inputs, weight=buffer, indices=indices)
    np.testing.assert_array_equal(rows, values)


# Q4_0 and Q8_0 are q4 and q8.
@on_targets("name", sorted(FORMATS.keys() - {"Q4_0", "Q8_0"}), "Q4_K")
def test_products_match_numpy_in_any_tiling_and_never_saturate(device, name):
    matrix, buffer, values = packed(device, name, 70, 1280)
    x = activations(np.random.default_rng(1), 23, 1280)
    expected = check_products(device, matrix, buffer, values, x)
    for rows in 1, 7:
        np.testing.assert_array_equal(multiply(device, matrix, [buffer], x[:rows])[0], expected[:rows])
    for byte in (0x77 if name == "MXFP4" else 0), 255:
        check_products(device, *packed(device, name, 70, 1280, byte), np.float32([[1], [-1]]).repeat(1280, 1))


@pytest.mark.parametrize("byte", [0, 255])
def test_iq4s_largest_weights_never_saturate_whichever_activations_are_large(device, byte):
    random = np.random.default_rng(3)
    x = (random.random((23, 512)) < random.random((23, 1)) ** 2) * random.uniform(0.9, 1, (23, 512)).astype(np.float32)
    check_products(device, *packed(device, "IQ4_NL", 70, 512, byte), x * np.float32(-1) ** np.int8(range(23))[:, None])


@pytest.mark.parametrize(
    "name", quick(["Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ3_S", "IQ4_XS", "MXFP4", *OTHER_FORMATS], "Q4_K")
)
@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: target.name)
def test_other_targets_tiles(kernels, target, name):
    with CpuDevice(kernels, target, threads=2) as device:
        for rows in 2, 23:
            check_products(device, *packed(device, name, 70, 512), activations(np.random.default_rng(2), rows, 512))


def test_mxfp4_keeps_the_least_scales_and_takes_zeros_with_any(device):
    blocks = random_rows("MXFP4", 64, 128)[0].reshape(256, 17)
    blocks[:, 0] = np.arange(256)
    blocks[141:, 1:] &= 0x88  # zeros of either sign
    values = gguf.dequantize(rows := blocks.reshape(64, -1), gguf.GGMLQuantizationType.MXFP4)
    matrix, buffer = Matrix(64, 128, MXFP4), upload(device, np.frombuffer(repack(rows, "MXFP4"), np.uint8))
    indices = upload(device, np.int32(range(64)))
    (held,) = run_rows(device, Embed(matrix, (FLOAT_ROWS,)), 64, 128, weight=buffer, indices=indices)
    assert np.array_equal(held, values) and 0 < np.abs(values[0]).max() < 1e-36
    x = 127 * np.eye(128, dtype=np.float32)  # which is quantised with a scale of 1
    np.testing.assert_array_equal(multiply(device, matrix, [buffer], x)[0], 127 * values.T)


@pytest.mark.parametrize("exponent", [141, 0xFF])
def test_mxfp4_weights_beyond_float16_or_with_a_scale_of_nan_are_refused(exponent):
    rows, _ = random_rows("MXFP4", 16, 256)
    rows[3, 17] = exponent
    with pytest.raises(FloatingPointError):
        repack(rows, "MXFP4")


@pytest.mark.parametrize("name", sorted(KEPT_FORMATS.keys() - {"MXFP4"}))
def test_a_scale_that_is_not_finite_is_refused(name):
    rows, _ = random_rows(name, 16, 256)
    rows.view(np.float16)[3, HALVES.get(name, [0])[-1]] = np.inf
    with pytest.raises(FloatingPointError):
        repack(rows, name)
