"""Results equal the solo run's through cache hits, preemption, swaps and restarts, on real kernels."""

from dataclasses import replace

import pytest

from hotloop import LLM, InputError, SamplingParams

from support.checkpoints import REAL, TOKENS
from support.harness import held_blocks, totals

GREEDY = SamplingParams(max_tokens=40, temperature=0, logprobs=2, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=1.0, top_p=0.95, seed=3, frequency_penalty=0.5)
pytestmark = pytest.mark.usefixtures("no_saved_kv")


def ids(*token_lists):
    return [{"prompt_token_ids": tokens} for tokens in token_lists]


def solo(model, prompts, params, **options):
    with LLM(model, enable_prefix_caching=False, kv_swap_gb=0, **options) as llm:
        each = params if isinstance(params, list) else [params] * len(prompts)
        return [llm.generate(prompt, own)[0] for prompt, own in zip(prompts, each, strict=True)]


def cached(results):
    return [result.num_cached_tokens for result in results]


def always_swap(llm):
    """With a tiny model, computing again is often the cheaper."""
    llm._engine.core.scheduler._swap_is_cheaper = lambda seq_blocks: True


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("quantization", ["none", "q8", "q4"])
def test_every_way_to_a_result_in_every_format(tiny, quantization, kv_cache_dtype):
    formats = {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
    prompts = ids(TOKENS[:270], TOKENS[:64], TOKENS[:100] + TOKENS[:9], TOKENS[5:66], TOKENS[9:40], TOKENS[:97])
    params = [GREEDY, SAMPLED, SAMPLED, replace(SAMPLED, n=3), GREEDY, replace(GREEDY, prompt_logprobs=1)]
    expected, hits = solo(tiny, prompts, params, **formats), [256, 63, 96, 32, 0, 0]

    with LLM(tiny, **formats) as llm:
        together, again = llm.generate(prompts, params), llm.generate(prompts, params)
        assert together == again == expected and (cached(together), cached(again)) == ([0, 63, 96, 0, 0, 0], hits)
    with LLM(tiny, max_num_batched_tokens=45, threads=3, **formats) as llm:
        restarted = llm.generate(prompts, params)
        assert restarted == expected and cached(restarted) == hits
        assert totals(llm).slow_hits == 256 + 32
    for caching in True, False:
        for swap in 0, 1:
            with LLM(tiny, kv_cache_tokens=320, kv_swap_gb=swap, enable_prefix_caching=caching, **formats) as llm:
                always_swap(llm)
                assert llm.generate(prompts, params) == expected and held_blocks(llm) == 0
                assert totals(llm).swaps if swap else totals(llm).recomputations and not totals(llm).swaps


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_prompts_around_a_block_boundary(reference, kv_cache_dtype):
    tokens, params = reference["tokens"], replace(GREEDY, max_tokens=3)
    prompts = ids(*(tokens[start : start + length] for start, length in enumerate([31, 32, 33])))
    others = ids(*(tokens[start : start + 9 * start] for start in range(1, 8)))
    with LLM(REAL, kv_cache_dtype=kv_cache_dtype) as llm:
        cold = [llm.generate(prompt, params)[0] for prompt in prompts]
        warm = [llm.generate(prompt, params)[0] for prompt in prompts]
        assert llm.reset_prefix_cache()
        beside = llm.generate(others + prompts, params)[7:]
    assert cold == warm == beside and (cached(cold), cached(warm)) == ([0, 0, 0], [0, 31, 32])


@pytest.mark.parametrize("model", ["tiny", pytest.param(REAL, marks=pytest.mark.long)])
def test_eight_long_choices_on_a_small_pool_with_a_tiny_slow_tier(tiny, model):
    model, gigabytes = (tiny, 5e-5) if model == "tiny" else (model, 2e-3)  # two blocks
    prompts, params = ids(TOKENS[:40]), replace(SAMPLED, n=8, max_tokens=300)
    with LLM(model, kv_cache_tokens=512, kv_swap_gb=gigabytes) as llm:
        always_swap(llm)
        results = llm.generate(prompts, params)
        assert totals(llm).recomputations and held_blocks(llm) == 0
    assert [len(output.token_ids) for output in results[0].outputs] == [300] * 8
    assert results == solo(model, prompts, params)


@pytest.mark.parametrize("model", ["tiny", pytest.param(REAL, marks=pytest.mark.long)])
def test_three_rounds_of_more_prompts_than_the_pool_holds(tiny, model):
    model, prompts = tiny if model == "tiny" else model, ids(*(TOKENS[n : n + 200] for n in range(32)))
    params = replace(GREEDY, max_tokens=60)
    expected = solo(model, prompts, params)
    with LLM(model, kv_cache_tokens=1024) as llm:
        for hit in 0, 192, 192:
            results = llm.generate(prompts, params)
            assert results == expected and cached(results) == [hit] * 32 and held_blocks(llm) == 0


def test_a_conversation_computes_only_its_new_turn(llm):
    messages, params = [{"role": "user", "content": "Name the capital of France. " * 5}], SamplingParams(temperature=0)
    (first,) = llm.chat(messages, replace(params, max_tokens=40))
    messages += [{"role": "assistant", "content": first.outputs[0].text}, {"role": "user", "content": "Go on."}]
    (second,) = llm.chat(messages, replace(params, max_tokens=1))
    computed = len(first.prompt_token_ids) + len(first.outputs[0].token_ids) - 1
    assert second.num_cached_tokens == computed // 32 * 32 > len(first.prompt_token_ids)


def test_only_equal_salts_share_blocks(tiny):
    with LLM(tiny) as llm:
        salts = [None, "a", "b", "a", None]
        results = [llm.generate({"prompt_token_ids": TOKENS[:40], "cache_salt": salt}, GREEDY)[0] for salt in salts]
        assert cached(results) == [0, 0, 0, 32, 32] and results[0] == results[1]
        for salt in "", 5:
            with pytest.raises(InputError, match="cache_salt"):
                llm.stream("a", cache_salt=salt)


def test_priorities_decide_who_goes_first(tiny):
    with LLM(tiny, max_num_seqs=1) as llm:
        assert cached(llm.generate(ids(*[TOKENS[:40]] * 3), GREEDY, priority=[2, 0, 1])) == [32, 0, 32]
        for priority in [1], "high", [0.5, 1]:
            with pytest.raises(InputError, match="priority"):
                llm.generate(["a", "b"], priority=priority)


def test_a_reset_is_refused_while_a_request_runs_and_then_reaches_the_disk(tiny):
    (prompt,) = ids(TOKENS[:70])
    with LLM(tiny) as llm:
        next(stream := llm.stream(prompt, GREEDY))
        assert not llm.reset_prefix_cache() and cached(llm.generate(prompt, GREEDY)) == [64]
        stream.close()
        assert llm.reset_prefix_cache()
    with LLM(tiny) as llm:
        assert cached(llm.generate(prompt, GREEDY)) == [0]
