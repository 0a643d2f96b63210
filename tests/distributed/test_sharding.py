"""A graph's shards: their bookkeeping at up to 32 ranks, and their results beside one rank's."""

import json
from array import array
from collections import Counter, defaultdict
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import pytest

from hotloop.abi.batch import Batch, Capacity, even_pools
from hotloop.abi.parallel import Rank, partition
from hotloop.core.json_config import JsonConfig
from hotloop.device.cpu.device import describe_cpu
from hotloop.device.cpu.host import Host
from hotloop.distributed.barrier import Barrier
from hotloop.executor.model_runner import ModelRunner
from hotloop.graph.functions import Weights, embed, sample
from hotloop.graph.lower import lower
from hotloop.graph.ops import Parameter, ParameterShard, parameters
from hotloop.graph.page import lay_out_pages
from hotloop.graph.passes import sharding
from hotloop.graph.passes.fusion import fuse, select_early
from hotloop.graph.passes.sharding import shard
from hotloop.graph.program import Region
from hotloop.kernels.formats import Q8, Matrix
from hotloop.kernels.rows import FLOAT_ROWS
from hotloop.kernels.rowwise import Embed
from hotloop.lang.target import AVX2
from hotloop.models.layers.mlp import Experts
from hotloop.models.registry import build_model
from hotloop.weights.shards import WeightShard

from support import gguf_blocks
from support.checkpoints import FAMILIES, write_family
from support.harness import BF16, F32, Graph, run_rows, upload
from support.rank_threads import on_all, workers
from support.suites import quick
from support.symmetric import barrier

WIDE = {"model_type": "qwen3_moe", "vocab_size": 5000, "hidden_size": 1024, "num_attention_heads": 36}
WIDE |= {"num_key_value_heads": 12, "num_hidden_layers": 3, "mlp_only_layers": [1], "intermediate_size": 1500}
WIDE |= {"head_dim": 64, "num_experts": 20, "num_experts_per_tok": 4}


def shards(config, *layout, fusion=True):
    graph = build_model(JsonConfig(config, "config")).outputs["logits"]
    graph = select_early(fuse(graph) if fusion else graph)
    matrices = {p: Matrix(p.out_features, p.in_features, Q8) for p in parameters(graph) if p.in_features}
    ranks = [Rank(number, *layout) for number in range(Rank(0, *layout).count)]
    graphs, device = [shard(graph, rank) for rank in ranks], describe_cpu(AVX2, 1)
    shares = [WeightShard(parameters(own), matrices) for own in graphs]
    capacity = Capacity(512, 16, 16, 1024, vocabulary=graph.dim, **even_pools(lay_out_pages(graph).groups, 64))
    return (
        graph,
        shares,
        [lower(sample(g), s.matrices, capacity, device, rank=r) for g, s, r in zip(graphs, shares, ranks, strict=True)],
    )


class Access(NamedTuple):
    """A call's access to some bytes of symmetric memory, between those barriers."""

    rank: int
    start: int
    stop: int
    region: int
    writes: bool
    is_own: bool  # known to touch its own buffer alone
    awaited: int
    signalled: int

    def precedes(self, other):
        return self.signalled < other.awaited


def accesses(program):
    """From the calls themselves, with each loop run twice."""
    offsets, steps, awaited, signalled = program.symmetric_layout()[0], [], 0, 0
    numbers = {region: number for number, region in enumerate(offsets)}
    for end, step in enumerate(program.calls, 1):
        steps += [step, *program.calls[end - step.loop : end]]
    for step in steps:
        if isinstance(step.kernel, Barrier):
            awaited, signalled = awaited + step.kernel.waits, signalled + step.kernel.signals
        for name, region in step.arguments.items():
            if isinstance(region, Region) and region in offsets:
                writes = name.startswith("out") or (step.label, name) in [
                    ("choose", "choices"),
                    ("attention", "partials"),
                ]
                reaches = {"peers", "sources", "returns"} & step.arguments.keys() and awaited == signalled
                place = offsets[region], offsets[region] + region.size, numbers[region]
                yield Access(program.rank.number, *place, writes, not reaches, awaited, signalled)


def check_windows(programs):
    """No two calls on different ranks, if they may run at once, meet in a buffer unless both read or both fill it."""
    layouts = [(list(offsets.values()), size) for offsets, size in (p.symmetric_layout() for p in programs)]
    barriers = [[(s.kernel, bool(s.loop)) for s in p.calls if isinstance(s.kernel, Barrier)] for p in programs]
    assert all(own == layouts[0] for own in layouts) and all(own == barriers[0] for own in barriers)
    ranks_by_kind = defaultdict(set)
    for access in (access for program in programs for access in accesses(program)):
        ranks_by_kind[access._replace(rank=0)].add(access.rank)
    for first, second in combinations(ranks_by_kind, 2):
        meet = first.start < second.stop and second.start < first.stop and not (first.is_own and second.is_own)
        apart = len(ranks_by_kind[first] | ranks_by_kind[second]) > 1
        if meet and apart and not (first.precedes(second) or second.precedes(first)):
            assert first.region == second.region and first.writes == second.writes, (first, second)


@pytest.mark.parametrize(
    "layout", [(32, 1, False), (32, 1, True), (1, 32, False), (8, 4, True), (5, 3, False)], ids=str
)
def test_the_bookkeeping_of_many_ranks(layout):
    graph, shares, programs = shards(WIDE, *layout)
    check_windows(programs)
    held = Counter()
    for piece in (p for share in shares for p in share.matrices if isinstance(p, ParameterShard)):
        held.update((piece.whole, matrix, row) for matrix in piece.matrices for run in piece.runs for row in run[::16])
    for whole in (p for p in parameters(graph) if p.in_features and not p.keep_float):
        copies = layout[1] if "q_proj" in whole.name else 1
        rows = product(range(whole.experts or 1), range(0, whole.out_features, 16))
        assert {held[whole, matrix, row] for matrix, row in rows} == {copies}
    assert sum(program.page_bytes[0] for program in programs) == layout[1] * shards(WIDE)[2][0].page_bytes[0]


@pytest.mark.parametrize("name", [name for name in FAMILIES if "resaved" not in name])
def test_no_family_races_in_symmetric_memory(tmp_path, name):
    config = json.loads((write_family(name, tmp_path) / "config.json").read_text())
    check_windows(shards(config, 3, 1, False, fusion=False)[2])
    check_windows(shards(config, 2, 2, True)[2])


def test_that_check_notices_a_region_that_is_reused_too_soon():
    programs = shards(WIDE, 2, 1, True)[2]
    for program in programs:
        program.symmetric = {
            region: (first, max(first, last - 1)) for region, (first, last) in program.symmetric.items()
        }
    with pytest.raises(AssertionError, match="Access"):
        check_windows(programs)


@pytest.mark.parametrize(("total", "unit"), [(0, 1), (3, 1), (347, 32), (49152, 32)])
def test_hands_cover_the_whole_and_the_first_is_the_longest(total, unit):
    for count in range(1, 33):
        runs = [partition(total, n, count, unit) for n in range(count)]
        assert [n for run in runs for n in run] == list(range(total))
        assert all(len(run) <= len(runs[0]) and (run.start % unit == 0 or not run) for run in runs)


@pytest.mark.parametrize("format", [F32, BF16, *gguf_blocks.FORMATS.values()], ids=str)
def test_any_rows_can_be_cut_from_a_packed_matrix(cpu, format):
    whole, matrix = Parameter((("w", 150),), 320), Matrix(150, 320, format)
    packed = np.random.default_rng(0).integers(64, size=matrix.size, dtype=np.uint8)  # finite as any float
    runs = range(16, 53), range(53, 53), range(70, 150)
    piece = ParameterShard(**vars(whole), whole=whole, runs=runs, matrices=range(1))
    share = WeightShard([piece], {whole: matrix})

    def rows_of(matrix, weight, count):
        indices = upload(cpu, np.int32(range(count)))
        return run_rows(cpu, Embed(matrix, (FLOAT_ROWS,)), count, 320, weight=weight, indices=indices)[0]

    own = rows_of(share.matrices[piece], share.load(cpu, cpu, {whole: upload(cpu, packed)})[piece], 128)
    assert np.array_equal(own[:117], rows_of(matrix, upload(cpu, packed), 150)[[*runs[0], *runs[2]]])
    assert not own[117:].any()


@pytest.mark.parametrize("ranks", quick([2, 3, 7], 3, 7))
def test_the_expert_exchange_equals_one_rank(cpu, kernels, ranks, monkeypatch):
    """Five experts leave some of seven ranks empty, and a repeated token sends every row to the same two."""
    monkeypatch.setattr(sharding, "ROWS_PER_EXPERT", 1)
    x = embed(Weights("embed"), 50, 72)
    for layer in "ab":
        x = x + Experts(40, "silu", 5, 2)(x, Weights(layer))
    alone = Graph(cpu, fuse(x), Q8, tokens=300)
    steps = [np.random.default_rng(0).integers(50, size=size).tolist() for size in (300, 1, 2, 23)] + [[7] * 300, [3]]
    expected = [alone.step((tokens, 0, range(10))) for tokens in steps]

    matrices = {p: Matrix(p.out_features, p.in_features, Q8) for p in alone.weights}
    graphs = [shard(alone.output, Rank(number, ranks, 1, True)) for number in range(ranks)]
    shares, capacity = [WeightShard(parameters(graph), matrices) for graph in graphs], alone.runner.capacity
    programs = [
        lower(graphs[n], shares[n].matrices, capacity, cpu.properties, rank=Rank(n, ranks, 1, True))
        for n in range(ranks)
    ]

    def work(memory):
        weights = shares[memory.rank].load(memory.device, cpu, alone.runner.weights)
        runner, found = ModelRunner(programs[memory.rank], memory.device, weights, memory), []
        for tokens in steps:
            batch = Batch(capacity)
            batch.add_sequence(array("i", tokens), 0, array("i", range(10)))
            runner.compute(batch)
            found.append(runner.output(len(tokens), 72))
            memory.device.launch(barrier(memory))
        return found

    with workers(kernels, ranks, programs[0].symmetric_layout()[1], threads=2) as members:
        for found in on_all(members, work):
            assert all(np.array_equal(own, wanted) for own, wanted in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (2, [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]),
        (3, [[0, 1, 6, 7], [2, 8], [3, 4, 5, 9, 10, 11]]),
        (6, [[n, n + 6] for n in range(6)]),
        (7, [[]] * 7),
    ],
)
def test_ranks_get_whole_cores_of_one_node(tmp_path, monkeypatch, ranks, expected):
    for cpu in range(12):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 6},{cpu % 6 + 6}")
        (folder.parent / f"node{cpu % 6 // 3}").mkdir()
    monkeypatch.setattr(Host, "allowed_cpus", lambda _: set(range(12)))
    assert Host(tmp_path).partition_cpus(ranks) == expected
