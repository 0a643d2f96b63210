"""What encoders add to the kernels: attention that looks both ways, pooling, segments and ReLU."""

from typing import get_args

import numpy as np
import pytest

from hotloop.graph.functions import Weights, activate, attend, embed, embed_segments, join, layer_norm, pool
from hotloop.graph.passes.fusion import fuse
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.pool import PoolMode

from kernels.test_attention import check_rounded_weights
from support import definitions
from support.definitions import evaluate
from support.harness import Graph, download

MODES = get_args(PoolMode)


def both_ways(queries, keys, size, **fields):
    return AttentionSpec(queries, keys, size, size**-0.5, unrotated_dim=size, causal=False, **fields)


CASES = {
    "plain": both_ways(3, 3, 32),
    "window": both_ways(4, 2, 22, window=65),
    "narrow window": both_ways(2, 1, 64, window=3),
    "biases": both_ways(4, 2, 22, bias_reach=40),
    "16 bits": both_ways(3, 3, 32, storage="int16"),
    "16 bits and window": both_ways(2, 2, 64, window=65, storage="int16"),
    "16 bits and biases": both_ways(2, 2, 64, bias_reach=128, storage="int16"),
    "8 bits, window and biases": both_ways(4, 2, 22, window=300, bias_reach=40, storage="int8"),
    "rotated": both_ways(3, 3, 32, storage="rotated int8"),
    "rotated, window and biases": both_ways(4, 2, 64, window=65, bias_reach=40, storage="rotated int8"),
}


def texts_of(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(50, size=length).tolist() for length in lengths]


def attention(device, heads):
    """Its biases stay the same beyond their reach, as a model's must."""
    biases = Weights("biases") if heads.bias_reach else None
    output = attend(embed(Weights("qkv"), 50, heads.qkv_width), None, heads, biases=biases)
    graph = Graph(device, output, tokens=1200, pages=48)
    if parameter := output.op.biases:
        places = np.clip(heads.bias_distances, -heads.bias_reach, heads.bias_reach) - heads.bias_distances.start
        graph.weights[parameter] = graph.weights[parameter].reshape(heads.num_heads, -1)[:, places].flatten()
        device.write(graph.runner.weights[parameter], graph.weights[parameter].tobytes())
    return graph


def check_attention(device, heads):
    graph, texts = attention(device, heads), texts_of(1, 560, 13, 256, 33, 257, 2)
    found = graph.encode(*texts)
    # The same float32 inputs, so that keys round to the same halves.
    inputs = [np.float32(evaluate(graph.output.inputs[0], graph.weights, tokens)) for tokens in texts]
    biases = graph.weights.get(graph.output.op.biases)
    expected = np.vstack([definitions.attend(qkv, np.zeros((len(qkv), 0)), heads, biases=biases) for qkv in inputs])
    if heads.is_rotated:
        check_rounded_weights(found, expected, device.properties.target)
    else:  # The bound for integers is that of causal attention.
        rounding = 256**0.5 * 0.5 / 32000 * np.abs(inputs[1]).max() if heads.integers else 0
        np.testing.assert_allclose(found, expected, atol=2e-5 + rounding)
    np.testing.assert_array_equal(np.vstack([graph.encode(tokens) for tokens in texts]), found)


def test_bidirectional_attention_matches_numpy_alone_and_packed(cpu):
    check_attention(cpu, CASES["8 bits, window and biases"])


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_bidirectional_attention_on_every_target(device, name):
    check_attention(device, CASES[name])


def pooled(device):
    x = embed(Weights("x"), 50, 45)
    return Graph(device, join(*(pool(x, mode) for mode in MODES)), tokens=400)


def test_every_pooling_mode_on_texts_of_any_length(device):
    graph = pooled(device)
    for skip, texts in (0, texts_of(1, 300, 2, 33, *[3] * 12)), (4, texts_of(5, 70, 6)):
        found = graph.encode(*texts, skip=skip)
        expected = np.vstack([evaluate(graph.output, graph.weights, tokens, skip=skip) for tokens in texts])
        np.testing.assert_allclose(found, expected, atol=1e-5)
        np.testing.assert_array_equal(graph.encode(texts[1], skip=skip)[0], found[1])


def test_nan_reaches_the_pooled_row_of_its_own_text(device):
    graph, texts = pooled(device), ([1, 2], [3, 7, 4], [5])
    expected, ((parameter, table),) = graph.encode(*texts), graph.weights.items()
    stored = download(device, weights := graph.runner.weights[parameter], np.float32)
    device.write(weights, np.where(stored == table[7, 44], np.nan, stored).tobytes())
    expected[1, [45 * n + 44 for n, mode in enumerate(MODES) if mode not in ("cls", "last")]] = np.nan
    np.testing.assert_array_equal(graph.encode(*texts), expected)


def test_segments_a_norm_with_no_bias_and_relu(device):
    x = embed(Weights("x"), 50, 45) + embed_segments(Weights("segments"), 2, 45)
    graph = Graph(device, fuse(activate(layer_norm(x, Weights("norm"), 1e-5, bias=False), "relu")))
    texts = texts_of(9, 3, 40)
    for second_start in 3, None:  # The second step must not see the segments of the first.
        expected = np.vstack([evaluate(graph.output, graph.weights, tokens, second_start) for tokens in texts])
        np.testing.assert_allclose(graph.encode(*texts, second_start=second_start), expected, atol=2e-6)
