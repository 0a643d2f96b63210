import numpy as np
import pytest

from hotloop.graph.backends import cpu as lowering
from hotloop.graph.functions import Weights, attend, embed, rotation
from hotloop.graph.ops import Rope
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu.attention import AttentionTiling

from support.definitions import attend as attend_in_numpy
from support.definitions import evaluate
from support.harness import Graph, download
from support.suites import on_targets

CASES = {
    "grouped": AttentionSpec(6, 2, 64, 0.125),
    "one KV head": AttentionSpec(7, 1, 80, 0.2),
    "ungrouped": AttentionSpec(2, 2, 96, 0.1),
    "wide": AttentionSpec(2, 1, 512, 0.05),
    "ragged size": AttentionSpec(4, 2, 22, 0.3),
    "window": AttentionSpec(4, 1, 64, 0.125, window=70),
    "cap and sinks": AttentionSpec(4, 2, 128, 0.5, window=300, soft_cap=5.0),
    "16 bits": AttentionSpec(6, 2, 64, 0.125, storage="int16"),
    "16 bits, window, cap and sinks": AttentionSpec(4, 1, 80, 0.2, window=300, soft_cap=5.0, storage="int16"),
    "8 bits": AttentionSpec(6, 2, 64, 0.125, storage="int8"),
    "8 bits, ragged, window and cap": AttentionSpec(4, 2, 22, 0.3, window=70, soft_cap=5.0, storage="int8"),
}
LENGTH, PAGES = 560, 18


def build(device, heads, gain=1.0, **sizes):
    angles = rotation(Rope(tuple(1000.0 ** -np.linspace(0, 1, heads.head_dim // 2))))
    qkv = embed(Weights("qkv"), 50, heads.qkv_width) * gain
    output = attend(qkv, angles, heads, Weights("sinks") if heads.soft_cap else None)
    return Graph(device, output, **{"tokens": LENGTH, "pages": 3 * PAGES} | sizes)


def in_chunks(graph, tokens, pages, sizes):
    starts = np.cumsum([0, *sizes])
    return np.vstack([graph.step((tokens[a : a + n], a, pages)) for a, n in zip(starts.tolist(), sizes, strict=False)])


@on_targets("name", CASES, "cap and sinks", "8 bits")
def test_matches_numpy_and_itself_however_it_is_cut(device, name):
    heads, random = CASES[name], np.random.default_rng(0)
    graph = build(device, heads)
    tokens, pages = random.integers(50, size=LENGTH).tolist(), random.permutation(3 * PAGES).reshape(3, -1).tolist()
    whole = graph.step((tokens, 0, pages[0]))

    # The same float32 inputs, so that keys round to the same halves.
    qkv, angles = (np.float32(evaluate(source, graph.weights, tokens)) for source in graph.output.inputs)
    expected = attend_in_numpy(qkv, angles, heads, graph.weights.get(graph.output.op.sinks))
    # Integers round each of a part's 256 weights by up to half a step in 32,000, and such errors add at random.
    rounding = 256**0.5 * 0.5 / 32000 * np.abs(qkv).max() if heads.integers else 0
    np.testing.assert_allclose(whole, expected, atol=2e-5 + rounding)

    # Steps of up to eight tokens split their history across tasks.
    np.testing.assert_array_equal(in_chunks(graph, tokens, pages[1], [1, 30, 1, 1, 220, 5, 1, 250, 8, 40, 1, 2]), whole)
    mixed = graph.step(
        (tokens[:37], 0, pages[2]), (tokens[-1:], LENGTH - 1, pages[0]), (tokens[300:320], 300, pages[1])
    )
    np.testing.assert_array_equal(mixed, np.vstack([whole[:37], whole[-1:], whole[300:320]]))


def test_tile_shape_changes_no_bit(device, monkeypatch):
    tokens = np.random.default_rng(1).integers(50, size=300).tolist()
    expected = build(device, CASES["window"]).step((tokens, 0, range(PAGES)))
    monkeypatch.setattr(lowering, "attention_tilings", lambda *_: [AttentionTiling(5, (5, 2, 1))])
    np.testing.assert_array_equal(build(device, CASES["window"]).step((tokens, 0, range(PAGES))), expected)


def test_histories_stay_whole_when_the_spare_slots_run_out(cpu):
    graph = build(cpu, CASES["grouped"], tokens=128, pages=16 * 40, context=1280)
    cpu.fill(graph.runner.caches[0], 0x31)
    sequences = [(list(range(n, n + 8)), 1270, range(40 * n, 40 * n + 40)) for n in range(16)]  # 512 extra parts
    np.testing.assert_array_equal(graph.step(*sequences), np.vstack([graph.step(one) for one in sequences]))


def test_pages_that_left_the_window_are_not_read(cpu):
    graph, tokens = build(cpu, CASES["window"]), list(range(50)) * 8
    whole = graph.step((tokens, 0, range(13)))
    poisoned = [40] * 10 + [10, 11, 12]  # position 399 sees back to 330, which is in page 10
    np.testing.assert_array_equal(graph.step((tokens[-1:], 399, poisoned)), whole[-1:])


def test_the_largest_integer_sums_do_not_overflow(device):
    """Queries lie along their keys, weights are even, and every value is the largest."""
    heads = CASES["16 bits"]
    ones = embed(Weights("qkv"), 1, heads.qkv_width)
    graph = Graph(device, attend(ones, rotation(Rope((0.0,) * 32)), heads), tokens=300)
    (weights,) = graph.runner.weights.values()
    for sign in 1, -1:
        device.write(weights, np.full(weights.size // 4, sign, np.float32).tobytes())
        np.testing.assert_allclose(graph.step(([0] * 300, 0, range(10))), sign, rtol=16 * 0.5 / 32000)


@pytest.mark.parametrize("name", ["grouped", "16 bits", "8 bits"])
def test_a_value_that_is_nan_reaches_only_the_rows_that_see_it(cpu, name):
    graph, heads = build(cpu, CASES[name]), CASES[name]
    expected = graph.step((range(40), 0, [0, 1]))
    ((parameter, table),) = graph.weights.items()
    packed = download(cpu, weights := graph.runner.weights[parameter], np.float32)
    cpu.write(weights, np.where(packed == table[33, heads.qkv_width - 1], np.nan, packed).tobytes())
    result = graph.step((range(40), 0, [0, 1]))
    np.testing.assert_array_equal(result[:33], expected[:33])
    assert np.isnan(result[33:, -1]).all()


@pytest.mark.parametrize("name", ["grouped", "16 bits", "8 bits"])
def test_keys_and_values_beyond_float16_saturate(cpu, name):
    result = build(cpu, CASES[name], gain=1e5).step((range(40), 0, [0, 1]))
    assert np.isfinite(result).all() and np.abs(result).max() == pytest.approx(65504)
