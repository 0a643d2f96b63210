"""Small engines on the emulated GPU."""

import pytest

from hotloop import LLM, SamplingParams

from support.accuracy import error, logprobs
from support.emulator.install import ON_REAL_GPU

GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
SMALL = {"max_num_batched_tokens": 48, "kv_cache_tokens": 512, "kv_swap_gb": 0.01, "speculative": "none"}
emulated = pytest.mark.skipif(ON_REAL_GPU, reason="needs the stand-in")


def noise_of_q8(folder, tokens):
    """A GPU rounds weights to 11 bits and activations to 8 or 11, each by its own size. That is finer than q8, whose
    8 bits go by the largest of a group. So on the same text, the CPU's q8 bounds how far the two devices may differ."""
    return error(*(logprobs(folder, tokens, quantization, device="cpu") for quantization in ("q8", "none")))


def uses_gpu(model, **options):
    with LLM(model, quantization="q4", **SMALL | options) as llm:
        return llm._engine.model.device.properties.target.is_gpu
