"""The stages of a mixture of experts."""

from array import array

import numpy as np
import pytest

from hotloop.abi.batch import Batch
from hotloop.graph.backend import backend_for
from hotloop.graph.functions import Weights, embed, logits
from hotloop.graph.passes.fusion import fuse, select_early
from hotloop.graph.program import Mixture
from hotloop.kernels.cpu.tiling import EXPERT_TILE_ROWS, ROW_RANGES
from hotloop.kernels.formats import Q4, Q8, ROTATED_Q4
from hotloop.kernels.gating import ChooseGated
from hotloop.kernels.moe import SOFTMAX, Gating, SortByExpert
from hotloop.models.layers.mlp import Experts

from support import definitions
from support.harness import BF16, Graph, Guarded, launch, task_rows, upload, upload_rows
from support.suites import on_targets, quick

W = Weights("w")


def mixture(experts=11, top_k=3, renormalise=True):
    return Experts(70, "silu", experts, top_k, renormalise)(embed(W["x"], 90, 45), W)


def choose(device, scores, top_k, renormalise=True, gating=SOFTMAX, bias=None):
    choices, weights = (Guarded(device, 4 * len(scores) * top_k) for _ in range(2))
    arguments = {"x": upload_rows(device, scores), "choices": choices.buffer, "weights": weights.buffer}
    kernel = backend_for(device.properties.target).router.choose(scores.shape[1], top_k, renormalise)
    if gating != SOFTMAX:
        kernel = ChooseGated(scores.shape[1], top_k, renormalise, gating)
        arguments |= {"bias": upload_rows(device, bias)} if gating.has_bias else {}
    launch(device, kernel, len(scores), block=task_rows(device), **arguments)
    return choices.read(np.int32).reshape(-1, top_k), weights.read(np.float32).reshape(-1, top_k)


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalise"), [(1, 1, True), (5, 5, False), (130, 8, False), (32, 8, True)]
)
def test_choosing_matches_numpy_and_ties_go_to_the_lower_expert(device, experts, top_k, renormalise):
    scores = np.float32(np.random.default_rng(1).normal(size=(19, experts)) * 3)
    scores[0], scores[1], scores[2], scores[3] = 0, scores[1].round(), scores[2] - 1e4, scores[3] * 100
    choices, weights = choose(device, scores, top_k, renormalise)
    expected = definitions.route(scores, top_k, renormalise)
    np.testing.assert_array_equal(choices, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize("score", [np.nan, -np.nan, np.inf, -np.inf])
def test_any_scores_lead_to_distinct_experts_that_exist(device, score):
    choices, _ = choose(device, np.float32([[score] * 7, [score, 0] * 3 + [score]]), 7)
    assert (np.sort(choices) == np.arange(7)).all()


GATINGS = {  # the experts, how many are chosen, and whether their weights are renormalised
    "ragged groups": (15, 4, True, Gating("sigmoid", True, 5, 2, 0.3, 2.5)),
    "DeepSeek-V3": (256, 8, True, Gating("sigmoid", True, 8, 4, 1e-20, 2.5)),
    "LFM2 with no bias": (32, 4, False, Gating("sigmoid", epsilon=1e-6)),
    "softmax in groups": (40, 6, False, Gating("softmax", False, 8, 3, scale=16.0)),
    "softmax with a bias": (7, 7, True, Gating("softmax", True)),
}


@pytest.mark.parametrize("name", quick(list(GATINGS), "ragged groups"))
def test_other_gatings_match_numpy_and_survive_any_scores(device, name):
    (experts, *rule, gating), random = GATINGS[name], np.random.default_rng(1)
    logits = np.float32(random.normal(size=(19, experts)) * 2)
    bias = np.float32(random.normal(size=experts).round() / 4)
    logits[0], bias = 0, bias * gating.has_bias  # The first row has ties, between groups too.
    choices, weights = choose(device, logits, *rule, gating, bias)
    expected = definitions.route(logits, *rule, gating, bias)
    np.testing.assert_array_equal(choices, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=3e-6)
    odd = random.choice(np.float32([np.nan, -np.nan, np.inf, -np.inf, 0]), logits.shape)
    odd[:4] = np.float32([np.nan, -np.nan, np.inf, -np.inf])[:, None]
    for row in choose(device, odd, *rule, gating, bias)[0]:
        assert len(set(row) & set(range(experts))) == rule[0]


@pytest.mark.parametrize(
    "sizes", [[0, 0, 0], [1, 0, 16, 17, 2, 1], [0, 2 * EXPERT_TILE_ROWS + 1, EXPERT_TILE_ROWS]], ids=str
)
def test_sorting_gives_every_row_one_slot_and_one_tile(cpu, sizes):
    choices = np.random.default_rng(2).permutation(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))
    words = {"slots": len(choices), "starts": len(sizes) + 1, "counts": 5} | {f"tiles{n}": 3 * 6 for n in range(4)}
    out = {name: Guarded(cpu, 4 * count) for name, count in words.items()}
    given = {
        "row_counts": upload(cpu, np.int32([9, len(choices)])),
        "word": 1,
        "choices": upload(cpu, np.int32([*choices, 0])),
    }
    launch(
        cpu,
        SortByExpert(len(sizes), 1, ROW_RANGES, EXPERT_TILE_ROWS),
        **given,
        **{name: guarded.buffer for name, guarded in out.items()},
    )
    slots, starts, counts, *lists = (guarded.read(np.int32) for guarded in out.values())
    assert slots.tolist() == np.argsort(np.argsort(choices, kind="stable")).tolist()
    assert starts.tolist() == np.cumsum([0, *sizes]).tolist() and counts[-1] == len(choices)
    served = []
    for rows, tiles, count in zip(ROW_RANGES, lists, counts, strict=False):
        for expert, first, size in tiles.reshape(-1, 3)[:count]:
            assert rows.min_rows <= size <= min(rows.max_rows, EXPERT_TILE_ROWS)
            served += [(slot, expert) for slot in range(first, first + size)]
    assert sorted(served) == list(enumerate(np.sort(choices)))


STEPS = {"one token": [4], "a few": range(9), "mixed": range(90), "all alike": [7] * 300}


def test_a_mixture_matches_its_definition(device):
    graph = Graph(device, fuse(mixture(renormalise=False)), BF16, tokens=300)
    for tokens in map(list, STEPS.values()):
        expected = definitions.evaluate(graph.output, graph.weights, tokens)
        np.testing.assert_allclose(graph.step((tokens, 0, range(10))), expected, atol=1e-5)


@on_targets("format", [ROTATED_Q4, Q4, Q8])
def test_neighbours_and_fusion_change_no_bit(device, format):
    fused, plain = (Graph(device, output, format, tokens=300) for output in (fuse(mixture()), mixture()))
    singly = np.vstack([fused.step(([token], 0, [0])) for token in range(90)])
    for tokens in map(list, STEPS.values()):
        for graph in fused, plain:
            np.testing.assert_array_equal(graph.step((tokens, 0, range(10))), singly[tokens])


def test_experts_that_were_not_chosen_play_no_part(cpu):
    graph = Graph(cpu, fuse(mixture()), BF16)
    expected, routes = graph.step(([4, 5], 0, [0])), graph.output.inputs[1]
    top_k = set(definitions.evaluate(routes, graph.weights, [4, 5])[0].flat)
    for parameter, buffer in graph.runner.weights.items():
        for expert in set(range(parameter.experts)) - top_k:
            size = buffer.size // parameter.experts
            cpu.fill(buffer.slice(expert * size, size), 0xFF)
    np.testing.assert_array_equal(graph.step(([4, 5], 0, [0])), expected)
    assert np.isnan(graph.step((range(60), 0, [0, 1]))).any()


def test_a_step_that_samples_nothing_leaves_no_shares_of_the_step_before(cpu):
    graph = Graph(cpu, select_early(fuse(logits(mixture(), W["x"], 90))), Q8)
    expected = graph.step((range(40), 0, [0, 1]))
    batch = Batch(graph.runner.capacity)
    batch.add_sequence(array("i", range(50, 90)), 0, array("i", [0, 1]))
    assert graph.runner.run(batch) == []
    timings = zip(graph.runner.program.calls, graph.runner.plan.profile(), strict=True)
    assert not any(timing.busy for step, timing in timings if step.mixture)  # which means that no task ran
    np.testing.assert_array_equal(graph.step((range(40), 0, [0, 1])), expected)


@pytest.mark.parametrize("rows", [1, 16, 70, 5000])
@pytest.mark.parametrize(("experts", "top_k"), [(32, 8), (4, 4)])
def test_the_expected_work_adds_up(rows, experts, top_k):
    used, slots = np.sum([Mixture(None, experts, top_k, r.min_rows, r.max_rows).expected(rows) for r in ROW_RANGES], 0)
    assert slots == pytest.approx(rows * top_k)
    assert used == pytest.approx(experts * (1 - (1 - top_k / experts) ** rows))
