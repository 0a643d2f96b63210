"""The kernels that keep a recurrent state, and the row-wise ones that their layers use."""

from itertools import pairwise

import numpy as np
import pytest

from hotloop.abi.batch import NO_STATE
from hotloop.graph.functions import Weights, broadcast, columns, embed, join, rms_norm
from hotloop.graph.recurrent import convolve, gated_delta, selective_scan
from hotloop.kernels.gated_delta import DeltaHeads
from hotloop.kernels.mamba import MambaHeads

from support import definitions
from support.checkpoints import TOKENS
from support.harness import Graph
from support.suites import quick

W = Weights("w")


def inputs(first, second):
    """They are an embedding's columns, so that nothing else rounds them."""
    x = embed(Weights("x"), 50, first + second)
    return columns(x, range(first)), columns(x, range(first, x.dim))


def delta(*sizes):
    heads = DeltaHeads(*sizes, 1e-6)
    given = inputs(heads.convolved + heads.values * heads.value_size, 2 * heads.values)
    return gated_delta(*given, heads, W["taps"], W["rates"], W["biases"], W["norm"])


def scan(*sizes):
    heads = MambaHeads(*sizes)
    return selective_scan(*inputs(heads.convolved, heads.count), heads, W["rates"], W["biases"], W["skips"])


LAYERS = {
    "ragged delta": delta(3, 2, 10, 7, 3),
    "Qwen3.5's delta": delta(1, 1, 128, 128, 4),
    "ragged convolution": convolve(embed(Weights("x"), 50, 70), W, 4, bias=True, silu=True),
    "LFM3's convolution": convolve(embed(Weights("x"), 50, 256), W, 7),
    "ragged scan": scan(10, 7, 2, 9, (0.2, 1.5)),
    "Granite's scan": scan(2, 64, 1, 128),
    "Nemotron's scan": scan(4, 80, 2, 128),
}


@pytest.mark.parametrize("name", quick(list(LAYERS), "ragged delta", "ragged scan"))
def test_a_recurrent_op_matches_its_definition_however_it_is_chunked(device, name):
    graph, tokens = Graph(device, LAYERS[name], tokens=128), [token % 50 for token in TOKENS[:100]]
    whole = graph.step((tokens, 0, range(4), NO_STATE, {40: 7}))
    expected = definitions.evaluate(graph.output, graph.weights, tokens)
    np.testing.assert_allclose(whole, expected, rtol=1e-3, atol=2e-4)

    slot, pieces = NO_STATE, []
    for step, (start, end) in enumerate(pairwise([0, 1, 2, 35, 36, 99, 100])):
        source, slot = slot, step // 2  # every other step is in place
        neighbour = tokens[:3], 0, range(4), NO_STATE, {3: 9}
        pieces.append(graph.step(neighbour, (tokens[start:end], start, range(4), source, {end: slot}))[3:])
    assert np.array_equal(np.vstack(pieces), whole)
    assert np.array_equal(graph.step((tokens[40:], 40, range(4), 7, {})), whole[40:])


@pytest.mark.long
@pytest.mark.parametrize(("runs", "size"), [(9, 7), (3, 80), (2, 64), (1, 45), (40, 1)])
def test_a_norm_over_groups_and_a_broadcast_to_heads(device, runs, size):
    wide, narrow = inputs(runs * size, runs)
    graph = Graph(device, join(rms_norm(wide, W, 1e-5, runs), broadcast(narrow, wide.dim)))
    expected = definitions.evaluate(graph.output, graph.weights, list(range(11)))
    np.testing.assert_allclose(graph.step((range(11), 0, [0])), expected, rtol=1e-5)
