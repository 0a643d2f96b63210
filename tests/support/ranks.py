"""Runs a model on several ranks, and compares its answers."""

from dataclasses import replace

from hotloop import LLM

from support.harness import held_blocks, totals
from support.same_bits import GREEDY, SAMPLED, requests


def split(tensor=1, context=1, experts=False):
    return {"tensor_parallel_size": tensor, "context_parallel_size": context, "enable_expert_parallel": experts}


def answers(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def under_pressure(model, tokens, **options):
    """A long prompt with forks, a hit on it, and then more than the pool holds, once swapped and once recomputed."""
    with LLM(model, kv_cache_tokens=320, max_num_batched_tokens=200, max_model_len=310, **options) as llm:
        scheduler, prompt = llm._engine.core.scheduler, {"prompt_token_ids": tokens[:290]}
        results = llm.generate(prompt, replace(SAMPLED, n=2)) + llm.generate(prompt, GREEDY)
        assert results[1].num_cached_tokens == 288
        for swaps in True, False:
            scheduler._swap_is_cheaper = lambda seq_blocks, swaps=swaps: swaps
            prompts, _ = requests(tokens[1 + 5 * swaps :], [64, 95, 96, *[32] * 7])  # the last fill a window's pool
            results += llm.generate(prompts, replace(GREEDY, max_tokens=20))
        grows = llm._engine.model.capacity.pages  # With no attention, a sequence that was admitted always has room.
        assert ((totals(llm).swaps and totals(llm).recomputations) or not grows) and not held_blocks(llm)
        assert llm.reset_prefix_cache() and llm.generate(prompt, GREEDY)[0].num_cached_tokens == 0
        assert llm.reset_prefix_cache()
    return answers(results)


_expected = {}


def check_same_bits(model, tokens, ranks, **options):
    if (key := (model, *options.items())) not in _expected:
        _expected[key] = under_pressure(model, tokens, **options)
    assert under_pressure(model, tokens, **options, **ranks) == _expected[key]
