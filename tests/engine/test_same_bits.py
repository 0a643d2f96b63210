"""A request's tokens and logprobs never depend on how, or beside what, it is computed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hotloop.device import select
from hotloop.graph.backends import cpu as lowering
from hotloop.kernels.cpu.tiling import Tiling

from support.checkpoints import REAL, TOKENS
from support.harness import held_blocks
from support.same_bits import alone, requests, uncached
from support.suites import quick, with_targets
from support.targets import TARGETS

FORMATS = ["none", "q8", "q4"]


@pytest.mark.parametrize("quantization", quick(FORMATS, "q8"))
def test_the_real_model(reference, quantization, monkeypatch):
    work = requests(reference["tokens"], [254, 31, 32, 33, 1, 7])
    with uncached(REAL, quantization=quantization) as llm:
        expected = alone(llm, *work)
        assert llm.generate(*work) == expected
    monkeypatch.setattr(lowering, "_matmul_tilings", lambda *_: [Tiling(7, 32, ((3, 1), (1, 2)))])
    with uncached(REAL, quantization=quantization, threads=3, max_num_batched_tokens=7) as llm:
        assert llm.generate(*work) == expected


@pytest.mark.parametrize(("target", "quantization"), with_targets(FORMATS, "none"))
def test_threads_chunks_and_neighbours_on_every_target(tiny, target, quantization, monkeypatch):
    monkeypatch.setattr(select, "choose_target", lambda _: target)
    work = requests(TOKENS, [290, 31, 32, 33, 1, 255, 64, 257])
    with uncached(tiny, quantization=quantization, threads=1) as llm:
        expected = alone(llm, *work)
    for options in (
        {"threads": 2},
        {"threads": 8, "max_num_batched_tokens": 1},
        {"threads": 5, "max_num_batched_tokens": 45},
    ):
        with uncached(tiny, quantization=quantization, **options) as llm:
            assert llm.generate(*work) == expected


def test_a_small_pool_and_no_fusion(tiny):
    work = requests(TOKENS, [100, 31, 32, 33, 90, 120])
    with uncached(tiny) as llm, uncached(tiny, kv_cache_tokens=160, max_num_seqs=2, fusion=False) as small:
        assert small.generate(*work) == alone(llm, *work)
        assert held_blocks(small) == 0


def test_callers_on_several_threads(tiny):
    prompts, params = requests(TOKENS, range(10, 250, 10))
    with uncached(tiny) as llm, ThreadPoolExecutor(6) as pool:
        assert [result for (result,) in pool.map(llm.generate, prompts, params)] == alone(llm, prompts, params)


@pytest.mark.skipif(len(TARGETS) < 3, reason="needs AVX2")
@pytest.mark.parametrize("quantization", quick(FORMATS, "none"))
def test_avx2_and_avx512_agree(tiny, quantization, monkeypatch):
    results = []
    for target in (target for target in TARGETS if target.name != "portable"):
        monkeypatch.setattr(select, "choose_target", lambda _, target=target: target)
        with uncached(tiny, quantization=quantization, threads=2) as llm:
            results.append(llm.generate(*requests(TOKENS, [290, 33])))
    assert len(results) > 1 and all(result == results[0] for result in results[1:])
