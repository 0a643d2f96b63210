from array import array
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import combinations

import numpy as np
import pytest

from hotloop.abi.batch import Batch, Capacity
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, activate, embed, linear
from hotloop.graph.ops import FusedLinear, in_order
from hotloop.graph.passes.fusion import fuse, select_early
from hotloop.graph.program import Region
from hotloop.kernels.formats import Q4, Q8
from hotloop.models.registry import build_model

from support.checkpoints import BASE
from support.definitions import evaluate
from support.harness import BF16, Graph

W = Weights("w")
X = embed(W["x"], 20, 45)


def llama(**changes):
    return build_model(JsonConfig(BASE | changes, "config")).outputs["logits"]


def computed(output):
    return [(len(t.op.weights), str(t.op.expression)) for t in in_order(output) if isinstance(t.op, FusedLinear)]


def gated(activation):
    return activate(linear(X, W["gate"], 70, bias=True), activation) * linear(X, W["up"], 70)


def shared():
    product = linear(X, W["a"], 45)
    return activate(product, "gelu") + product


FUSIONS = {
    "bias, scale and residual": (
        X + linear(X, W["a"], 45, bias=True) * 0.5,
        [(1, "operand0 + (product0 + vector0) * 0.5")],
    ),
    "SwiGLU": (gated("silu"), [(2, "silu(product0 + vector0) * product1")]),
    "GeGLU": (gated("gelu_tanh"), [(2, "gelu_tanh(product0 + vector0) * product1")]),
    "needed twice": (shared(), [(1, "product0"), (0, "gelu(operand0)"), (0, "operand0 + operand1")]),
    "three matrices": (
        gated("gelu") + linear(X, W["c"], 70),
        [(1, "product0"), (2, "gelu(product0 + vector0) * product1 + operand0")],
    ),
    "different inputs": (
        linear(X, W["a"], 9) + linear(activate(X, "silu"), W["b"], 9),
        [(0, "silu(operand0)"), (1, "product0"), (1, "product0 + operand0")],
    ),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_fusion_folds_sole_consumers_and_changes_no_bit(cpu, name):
    output, expected = FUSIONS[name]
    assert computed(fuse(output)) == expected
    tokens = list(range(6))
    fused, plain = (Graph(cpu, graph, Q8, tokens=6) for graph in (fuse(output), output))
    np.testing.assert_array_equal(fused.step((tokens, 0, [0])), plain.step((tokens, 0, [0])))
    np.testing.assert_array_equal(
        evaluate(fused.output, fused.weights, tokens), evaluate(output, plain.weights, tokens)
    )


@pytest.mark.parametrize("format", [Q4, BF16], ids=str)
def test_passes_change_no_bit_of_a_model(cpu, format):
    model, step = llama(), (range(50), 0, [3, 1])
    rewritten = select_early(fuse(model))
    assert [t.rows for t in in_order(rewritten) if isinstance(t.op, FusedLinear)] == ["tokens"] * 5 + ["samples"] * 4
    np.testing.assert_array_equal(Graph(cpu, rewritten, format).step(step), Graph(cpu, model, format).step(step))


def test_a_model_matches_its_definition(device):
    graph = Graph(device, select_early(fuse(llama())), BF16, tokens=7)
    expected = evaluate(llama(), graph.weights, list(range(7)))
    # A key that rounds to the neighbouring half moves by 2^-11 of its size.
    np.testing.assert_allclose(graph.step((range(7), 0, [0])), expected, atol=2.0**-11 * np.abs(expected).max())


def test_layers_share_kernels_and_memory(cpu):
    shallow, deep = (Graph(cpu, select_early(fuse(llama(num_hidden_layers=n))), Q4).runner.program for n in (3, 12))
    assert {step.kernel for step in deep.calls} == {step.kernel for step in shallow.calls}
    offsets, size = deep.layout()
    assert size < 1.1 * shallow.layout()[1]
    for step in deep.calls:
        regions = {source for source in step.arguments.values() if isinstance(source, Region)}
        for a, b in combinations(regions, 2):
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]


def test_masks_can_be_written_while_the_step_runs(cpu):
    runner = Graph(cpu, select_early(fuse(llama())), Q4).runner
    batch = Batch(runner.capacity)
    batch.add_sequence(ints(4, 5), 0, ints(0))
    for row in range(2):
        batch.add_sample(row, mask=row)
    runner.masks_ready.clear()
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(runner.run, batch)
        assert not wait([step], timeout=0.2).done
        for index, token in enumerate([300, 7]):
            runner.set_mask(index, (1 << token).to_bytes(4 * runner.capacity.mask_words, "little"))
        runner.masks_ready.set()
        assert [sample.token for sample in step.result()] == [300, 7]


def test_an_empty_batch_is_refused(cpu):
    runner = Graph(cpu, select_early(fuse(llama())), Q4).runner
    with pytest.raises(ValueError, match="empty"):
        runner.run(Batch(runner.capacity))


def test_a_very_deep_model_needs_no_recursion():
    assert len(in_order(select_early(fuse(llama(num_hidden_layers=400))))) > 2800


def ints(*values):
    return array("i", values)


BAD_INDICES = {
    "token too high": lambda b: b.add_sequence(ints(100), 0, ints(0)),
    "negative token": lambda b: b.add_sequence(ints(-1), 0, ints(0)),
    "page too high": lambda b: b.add_sequence(ints(1), 32, ints(0, 4)),
    "negative page": lambda b: b.add_sequence(ints(1), 0, ints(-1)),
    "too few pages": lambda b: b.add_sequence(ints(1), 32, ints(0)),
    "negative position": lambda b: b.add_sequence(ints(1, 1), -1, ints(0)),
    "past the context": lambda b: b.add_sequence(ints(1), 64, ints(0, 1, 2)),
    "too many tokens": lambda b: b.add_sequence(ints(*[1] * 8), 0, ints(0)),
    "no tokens": lambda b: b.add_sequence(ints(), 0, ints(0)),
    "row": lambda b: b.add_sample(1),
    "target": lambda b: b.add_sample(0, target=100),
    "logprobs": lambda b: b.add_sample(0, logprobs=21),
    "mask": lambda b: b.add_sample(0, mask=2),
    "adjusted token": lambda b: b.add_sample(0, adjustments=ints(100, 0, 0)),
    "too many adjustments": lambda b: b.add_sample(0, adjustments=ints(1, 0, 0) * 3000),
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_batch_takes_no_bad_index(name):
    batch = Batch(Capacity(tokens=8, sequences=2, samples=2, context=64, pages=(4,), vocabulary=100))
    batch.add_sequence(ints(5), 0, ints(3))
    before = repr(vars(batch))
    with pytest.raises(IndexError):
        BAD_INDICES[name](batch)
    assert repr(vars(batch)) == before
