import numpy as np
import pytest

from hotloop.abi.batch import SampleField
from hotloop.kernels.cpu.products import product_for
from hotloop.kernels.formats import Q4, Q8, ROTATED_Q4, Matrix
from hotloop.kernels.rope import Rotation
from hotloop.kernels.rows import FLOAT_ROWS
from hotloop.kernels.rowwise import Embed, Join, LayerNorm, RmsNorm, Select

from support import definitions
from support.harness import BF16, F16, F32, Guarded, launch, pack_matrix, run_rows, task_rows, upload, upload_rows


@pytest.mark.parametrize("seed", range(3))
def test_norm_and_its_quantised_outputs(device, seed):
    random = np.random.default_rng(seed)
    rows, width = int(random.integers(3, 40)), int(random.integers(1, 700))
    x, weight = random.normal(size=(rows, width)).astype(np.float32), random.normal(size=width).astype(np.float32)
    x[0], x[1, 0] = 0, 1e5
    formats = (FLOAT_ROWS, *(product_for(Matrix(1, 1, format), device.properties.target).rows for format in (Q4, Q8)))
    arguments = {"x": upload_rows(device, x), "weight": upload_rows(device, weight)}
    floats, *quantized = run_rows(device, RmsNorm(width, 1e-5, formats), rows, width, **arguments)
    np.testing.assert_allclose(floats, definitions.rms_norm(x, weight, 1e-5), rtol=1e-6)
    for values in quantized:
        np.testing.assert_array_equal(values, definitions.quantize_rows(floats))


@pytest.mark.parametrize("format", [Q4, Q8, BF16, F16, F32], ids=str)
def test_embedding_reads_the_packed_matrix(device, format):
    random = np.random.default_rng(1)
    matrix, buffer, held = pack_matrix(device, random.normal(size=(141, 75)), format)
    tokens = random.permutation(141).astype(np.int32)
    (rows,) = run_rows(device, Embed(matrix, (FLOAT_ROWS,)), 141, 75, weight=buffer, indices=upload(device, tokens))
    np.testing.assert_array_equal(rows, held[tokens])


@pytest.mark.parametrize("width", [75, 500])
def test_embedding_undoes_the_rotation(device, width):
    random = np.random.default_rng(2)
    matrix, buffer, held = pack_matrix(device, random.normal(size=(141, width)), ROTATED_Q4)
    indices = upload(device, tokens := random.permutation(141).astype(np.int32))
    (rows,) = run_rows(device, Embed(matrix, (FLOAT_ROWS,)), 141, width, weight=buffer, indices=indices)
    np.testing.assert_allclose(rows, held[tokens], rtol=2e-7)


@pytest.mark.parametrize("width", [1, 45, 768])
def test_layer_norm_with_a_mean_far_from_zero(device, width):
    random = np.random.default_rng(width)
    x, weight, bias = (np.float32(random.normal(size=shape)) for shape in ((11, width), width, width))
    x[0], x[1] = 0, x[1] + 100
    arguments = {name: upload_rows(device, values) for name, values in {"x": x, "weight": weight, "bias": bias}.items()}
    (result,) = run_rows(device, LayerNorm(width, 1e-5, (FLOAT_ROWS,)), 11, width, **arguments)
    # The mean is rounded at the size of the values, which a few units in the last place of 100 cover.
    np.testing.assert_allclose(result, definitions.layer_norm(x, weight, bias, 1e-5), atol=4 * 100 * 2.0**-22)


def test_join(device):
    widths = 45, 3, 64, 17
    parts = [np.float32(np.random.default_rng(width).normal(size=(9, width))) for width in widths]
    arguments = {f"x{n}": upload_rows(device, part) for n, part in enumerate(parts)}
    (joined,) = run_rows(device, Join(widths, (FLOAT_ROWS,)), 9, sum(widths), **arguments)
    np.testing.assert_array_equal(joined, np.hstack(parts))


def test_select(device):
    x, records = np.random.default_rng(2).normal(size=(9, 45)), np.zeros((11, len(SampleField)), np.int32)
    records[:, SampleField.ROW] = chosen = [8, 0, 3, 3, 1, 2, 7, 6, 5, 4, 8]
    arguments = {"x": upload_rows(device, x), "samples": upload(device, records)}
    np.testing.assert_array_equal(
        run_rows(device, Select(45, (FLOAT_ROWS,)), 11, 45, **arguments)[0], np.float32(x[chosen])
    )


@pytest.mark.parametrize("pairs", [5, 32])
def test_rotation(device, pairs):
    positions, frequencies = [0, 1, 77, 8191, 1_000_000], np.float32(10000.0 ** -np.linspace(0, 1, pairs))
    out = Guarded(device, 5 * 4 * (32 if pairs == 5 else 64))
    places = upload(device, np.int32([[position, 0] for position in positions]))
    arguments = {"slot_mapping": places, "frequencies": upload(device, frequencies), "out0": out.buffer}
    launch(device, Rotation(pairs, 1.2), 5, block=task_rows(device), **arguments)
    result = out.read(np.float32).reshape(5, -1)[:, : 2 * pairs]
    np.testing.assert_allclose(result, definitions.rotation(positions, frequencies, 1.2), atol=1e-7)
