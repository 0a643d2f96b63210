import numpy as np
import pytest

from hotloop import LLM
from hotloop.core.errors import KernelError
from hotloop.kernels.formats import Q4, Q8, Q16, ROTATED_Q4

from support.checkpoints import write_checkpoint
from support.definitions import fit_q4
from support.harness import BF16, F16, download, pack_matrix


def correlated_inputs(random, tokens, width):
    """A few shared directions, some noise, and columns of very different strength."""
    mixing = random.normal(size=(12, width))
    x = random.normal(size=(tokens, 12)) @ mixing + random.normal(size=(tokens, width))
    return np.float32(x * random.lognormal(sigma=0.7, size=width))


def test_floats_are_packed_exactly_and_q8_to_half_a_step(device):
    values = np.random.default_rng(7).normal(size=(70, 96)) * np.logspace(-6, 3, 70)[:, None]
    np.testing.assert_array_equal(pack_matrix(device, values, F16)[2], values.astype(np.float16))
    steps = np.abs(values).reshape(70, 3, 32).max(-1).repeat(32, 1) / 127
    assert (np.abs(pack_matrix(device, values, Q8)[2] - values) <= 0.501 * (steps + 2.0**-24)).all()


def test_fitting_q4_matches_numpy(device):
    random = np.random.default_rng(8)
    weights, sample = random.standard_t(5, size=(128, 96)), correlated_inputs(random, 200, 96)
    same_rows = np.isclose(pack_matrix(device, weights, Q4, sample)[2], fit_q4(weights, sample), atol=1e-6).all(1)
    assert same_rows.mean() > 0.95  # rounding to float32 can tip a near tie, and the rest of that row follows


def test_fitting_halves_the_error_on_inputs_that_it_has_not_seen(cpu):
    random = np.random.default_rng(9)
    weights, x = random.standard_t(5, size=(70, 1100)), correlated_inputs(random, 800, 1100)  # three spans
    calibrated, plain = (pack_matrix(cpu, weights, Q4, sample)[2] for sample in (x[:400], None))
    errors = [np.square(x[400:] @ (held - weights).T).mean() for held in (calibrated, plain)]
    assert errors[0] < errors[1] / 2


def test_rotation_halves_the_error_again_if_a_few_inputs_dwarf_the_rest(cpu):
    random = np.random.default_rng(11)
    weights, x = random.standard_t(5, size=(70, 1100)), correlated_inputs(random, 800, 1100)
    x[:, ::100] = 100 * random.normal(size=(800, 11))
    errors = [
        np.square(x[400:] @ (pack_matrix(cpu, weights, f, x[:400])[2] - weights).T).mean() for f in (ROTATED_Q4, Q4)
    ]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("format", [Q4, ROTATED_Q4], ids=str)
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e30, 1e-30])
def test_a_useless_sample_gives_the_weights_that_none_would(cpu, value, format):
    weights = np.random.default_rng(10).normal(size=(20, 50))
    held = pack_matrix(cpu, weights, format, np.full((3, 50), value))[2]
    np.testing.assert_allclose(held, pack_matrix(cpu, weights, format)[2], rtol=2e-3)


def test_no_option_changes_the_fitted_weights_and_fitting_frees_its_memory(tmp_path):
    results = []
    for name, options in ("a", {"threads": 1}), ("b", {"threads": 3, "fusion": False, "kv_cache_dtype": "int8"}):
        (folder := tmp_path / name).mkdir()
        live = []
        for _ in range(2):  # the first start packs
            with LLM(
                write_checkpoint(folder) if not live else folder, quantization="q4", kv_cache_tokens=64, **options
            ) as llm:
                device = llm._engine.model.device
                live.append(device.live_bytes)
                results.append(
                    [download(device, buffer).tobytes() for buffer in llm._engine.model.runner.weights.values()]
                )
        assert live[0] == live[1]
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(
    ("format", "value"),
    [(BF16, np.nan), (Q8, np.inf), (Q8, 1e8), (Q16, 1e30), (Q4, -1e6), (ROTATED_Q4, np.nan), (ROTATED_Q4, 3e38)],
    ids=str,
)
def test_unusable_weights_fail_the_packing(cpu, format, value):
    with pytest.raises(KernelError, match="failed with status 1"):
        pack_matrix(cpu, np.full((3, 5), value), format)
