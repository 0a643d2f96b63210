"""Compares logprobs with a reference, and reads the error for a bad checkpoint."""

import numpy as np
import pytest

from hotloop import LLM, HotloopError, SamplingParams

from support.checkpoints import TOKENS


def logprobs(folder, tokens=TOKENS, quantization="none", **options):
    with LLM(folder, quantization=quantization, **options) as llm:
        (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert result.prompt_logprobs[0] is None
    return np.array([entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)])


def error(values, expected):
    return np.abs(np.subtract(values, expected)).mean()


def refusal(model, **options):
    with pytest.raises(HotloopError) as caught:
        LLM(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
