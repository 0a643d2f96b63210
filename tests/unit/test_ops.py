"""An op is declared in one place, and a pass that has no rule for it says so."""

from dataclasses import dataclass

import pytest

from hotloop.abi.batch import Capacity, KVCacheSpec
from hotloop.abi.parallel import ALONE, Rank
from hotloop.device.cuda.typical import describe_gpu
from hotloop.device.device import Properties
from hotloop.graph import ops
from hotloop.graph.functions import Weights, attend, embed, linear
from hotloop.graph.lower import lower
from hotloop.graph.page import lay_out_pages
from hotloop.graph.passes.sharding import shard
from hotloop.graph.recurrent import convolve, gated_delta, selective_scan
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.formats import Q8, Matrix
from hotloop.kernels.gated_delta import DeltaHeads
from hotloop.kernels.mamba import MambaHeads
from hotloop.lang.target import AVX2, GPU_TARGETS

CPU, GPU = Properties("a processor", AVX2, 4, 4, 32768, 64, 0), describe_gpu(GPU_TARGETS["sm_90"])
W = Weights("layer")
X = embed(W["embed"], 64, 64)


@dataclass(frozen=True)
class Forgotten(ops.Op):
    weight: ops.Parameter | None = None
    others: tuple[ops.Parameter, ...] = ()


class ForgottenRowOp(ops.RowOp):
    pass


def lowered(graph, device, rank=ALONE):
    matrices = {p: Matrix(p.out_features, p.in_features, Q8) for p in ops.parameters(graph) if p.in_features}
    return lower(graph, matrices, Capacity(16, 1, 1, 32, (), 64), device, rank=rank)


@pytest.mark.parametrize("device", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("rank", [ALONE, Rank(1, 2)], ids=["alone", "rank"])
def test_an_op_with_no_lowering_is_an_error(device, rank):
    assert lowered(shard(X * 2, rank), device, rank).calls
    with pytest.raises(NotImplementedError, match="lower the op ForgottenRowOp"):
        lowered(shard(X.then(ForgottenRowOp()), rank), device, rank)


def test_an_op_that_mixes_rows_and_has_no_sharding_is_an_error():
    with pytest.raises(NotImplementedError, match="shard the op Forgotten"):
        shard(X.then(Forgotten()), Rank(0, 2))


def test_a_stateful_op_must_declare_its_cache_its_shards_and_its_cost():
    class Incomplete(ops.StatefulOp):
        pass

    with pytest.raises(TypeError, match=r"cache_spec.*cost.*shard"):
        Incomplete()


def test_a_new_op_finds_its_own_parameters():
    a, b, c = (ops.Parameter(((name, 64),)) for name in "abc")
    assert ops.parameters(X.then(Forgotten(a, (b, c, a))).then(Forgotten())) == [X.op.weight, a, b, c]


def stateful_layers():
    attention, delta = AttentionSpec(6, 3, 32, 1.0, 64, unrotated_dim=32), DeltaHeads(3, 2, 32, 40, 4, 1e-6)
    qkvz = linear(X, W["qkvz"], delta.convolved + delta.values * delta.value_size)
    recurrent = gated_delta(qkvz, linear(X, W["ba"], 2 * delta.values), delta, W["conv"], W["a"], W["b"], W["norm"])
    convolved = convolve(linear(X, W["x"], 100), W["conv"], 3, bias=True)
    return attend(linear(X, W["qkv"], attention.qkv_width), None, attention), recurrent.inputs[0], convolved


def test_stateful_ops_name_their_caches():
    groups = [lay_out_pages(layer).groups for layer in stateful_layers()]
    assert groups == [(KVCacheSpec(window=64),), *[(KVCacheSpec(recurrent=True),)] * 2]


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("layer", stateful_layers(), ids=["attention", "delta", "convolution"])
def test_the_shards_of_a_stateful_op_cover_its_columns_and_its_cost_once(layer, ranks):
    shards = [layer.op.shard(Rank(number, ranks)) for number in range(ranks)]
    assert [column for each in shards for column in each.outputs[each.number]] == list(range(layer.dim))
    for n, source in enumerate(layer.inputs):
        assert sorted(column for each in shards for run in each.inputs[n] for column in run) == list(range(source.dim))
    costs = [each.op.cost(7, 100) for each in shards]
    assert tuple(map(sum, zip(*costs, strict=True))) == layer.op.cost(7, 100)


@pytest.mark.parametrize("ranks", [1, 2, 5, 9])
def test_each_shard_of_a_scan_gets_the_time_steps_of_the_heads_in_its_strips(ranks):
    heads = MambaHeads(6, 24, 2, 16)
    xbc, times = linear(X, W["xbc"], heads.convolved), linear(X, W["dt"], heads.count)
    layer = selective_scan(xbc, times, heads, W["a"], W["b"], W["d"]).inputs[0]
    owners = [{3 * (column // 96) + min(column % 96 // 24, 2)} for column in range(layer.dim)]
    shards = [layer.op.shard(Rank(number, ranks)) for number in range(ranks)]
    assert [column for each in shards for column in each.outputs[each.number]] == list(range(layer.dim))
    for each in shards:
        assert set(each.inputs[0][0]) == set().union(*(owners[column] for column in each.outputs[each.number]))
    assert tuple(map(sum, zip(*(each.op.cost(7, 100) for each in shards), strict=True))) == layer.op.cost(7, 100)
