"""Requests whose results must never depend on how they are run."""

from dataclasses import replace

from hotloop import LLM, SamplingParams

GREEDY = SamplingParams(max_tokens=5, temperature=0, logprobs=3, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=1.0, top_p=0.9, seed=3, repetition_penalty=1.2, prompt_logprobs=1)


def requests(tokens, lengths):
    prompts = [{"prompt_token_ids": tokens[start : start + length]} for start, length in enumerate(lengths)]
    return prompts, [(GREEDY, SAMPLED)[index % 2] for index in range(len(prompts))]


def uncached(model, **options):
    """A second run must be computed again, if it is to show anything."""
    return LLM(model, enable_prefix_caching=False, **options)


def alone(llm, prompts, params):
    return [llm.generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]
