"""Larger checkpoints and longer contexts."""

import json

import pytest

from hotloop import LLM, SamplingParams

from support.accuracy import error, logprobs
from support.checkpoints import GRANITE_4, GRANITE_MOE
from support.same_bits import alone, requests, uncached
from support.serving import CHAT, Server, user

pytestmark = pytest.mark.long
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
Q4_0_FILE_BYTES = 229_118_432


def test_q4_is_no_larger_than_q4_0_and_answers(reference):
    with LLM(MEDIUM, quantization="q4") as llm:
        assert llm._engine.model.compiled.packed_bytes <= Q4_0_FILE_BYTES
        assert "Paris" in llm.chat(reference["chat"], SamplingParams(temperature=0, max_tokens=20))[0].outputs[0].text


def test_a_full_context_has_the_same_bits_in_any_chunks(reference):
    prompt = {"prompt_token_ids": (reference["tokens"] * 12)[:8180]}
    params, results = SamplingParams(temperature=0, logprobs=2, ignore_eos=True), []
    for budget in (512, 201):
        with LLM(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            quantization="q4",
            enable_prefix_caching=False,
            max_num_batched_tokens=budget,
        ) as llm:
            results.append(llm.generate(prompt, params))
    assert results[0] == results[1] and len(results[0][0].outputs[0].token_ids) == 12


@pytest.mark.parametrize(("quantization", "limit"), [("none", 0.02), ("q8", 0.09)])
def test_the_real_mixture_of_experts_matches_transformers(reference, quantization, limit):
    expected = reference[GRANITE_MOE]
    assert error(logprobs(GRANITE_MOE, expected["tokens"], quantization), expected["float32"]) <= limit


def test_the_real_mixture_of_experts_answers_and_keeps_its_bits(reference):
    work = requests(reference[GRANITE_MOE]["tokens"], [700, 31, 33, 1, 7])
    with uncached(GRANITE_MOE, quantization="q4") as llm:
        assert "Paris" in llm.chat(reference["chat"], SamplingParams(temperature=0, max_tokens=20))[0].outputs[0].text
        expected = alone(llm, *work)
    with uncached(GRANITE_MOE, quantization="q4", threads=1, max_num_batched_tokens=45) as llm:
        assert llm.generate(*work) == expected


@pytest.mark.parametrize(("quantization", "limit"), [("none", 0.02), ("q8", 0.09)])
def test_granite_4_matches_transformers_and_answers(reference, quantization, limit):
    expected = reference[GRANITE_4]
    assert error(logprobs(GRANITE_4, expected["tokens"], quantization), expected["float32"]) <= limit
    with LLM(GRANITE_4, quantization=quantization) as llm:
        assert "Paris" in llm.chat(reference["chat"], SamplingParams(temperature=0, max_tokens=20))[0].outputs[0].text


def test_granite_calls_tools_in_its_own_spelling():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the weather in a city", "parameters": parameters}
    with Server(GRANITE_MOE, "--served-model-name", "*") as server:
        for strict in False, True:
            tools = [{"type": "function", "function": function | {"strict": strict}}]
            asked = {"messages": user("What's the weather in Paris?"), "temperature": 0, "max_tokens": 60}
            (call,) = server.ask(CHAT, tools=tools, **asked)["choices"][0]["message"]["tool_calls"]
            assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
