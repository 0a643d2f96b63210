"""What is particular to `AsyncLLM`, and to structured outputs and tools in Python."""

import asyncio
import os
import re
import signal
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest

from hotloop import LLM, AsyncLLM, HotloopError, InputError, SamplingParams, StructuredOutputsParams

from support.serving import is_running, user

SHORT, ENDLESS = SamplingParams(max_tokens=8, n=2, seed=1, logprobs=1), SamplingParams(ignore_eos=True)
SHORT = replace(SHORT, stop_token_ids=range(3), logit_bias={np.int64(9): 1.0}, stop=[np.str_("x")])


def test_it_gives_what_llm_does_and_cancelling_ends_the_work(chatty):
    async def main():
        async with AsyncLLM(chatty, max_num_seqs=1) as llm:
            assert llm.max_model_len > 1000 and await llm.generate([]) == []
            endless = asyncio.create_task(llm.generate("a", ENDLESS))
            await asyncio.sleep(0.2)
            endless.cancel()
            async with aclosing(llm.stream("a", ENDLESS)) as pieces:
                assert (await anext(pieces)).token_ids
            with pytest.raises(InputError, match="prompt 1"):
                await llm.generate(["a", ""])
            results = await llm.generate(["abc", "xy"], SHORT)
            assert await llm.reset_prefix_cache()
        with pytest.raises(HotloopError, match="closed"):
            await llm.generate("a")
        assert not is_running(llm._client.pid)
        return results

    with LLM(chatty) as llm:
        assert asyncio.run(main()) == llm.generate(["abc", "xy"], SHORT)


def test_closing_fails_those_who_wait_and_always_ends_the_process(chatty):
    async def close_during(call, loaded):
        llm = AsyncLLM(chatty)
        if loaded:
            await llm.generate("a", SHORT)
            os.kill(llm._client.pid, signal.SIGSTOP)
            asyncio.get_running_loop().call_later(0.2, os.kill, llm._client.pid, signal.SIGCONT)
        waiting = asyncio.create_task(call(llm))
        await asyncio.sleep(0.05)
        await llm.close()
        assert not is_running(llm._client.pid)
        return await waiting

    with pytest.raises(HotloopError, match="closed"):
        asyncio.run(close_during(lambda llm: llm.generate("a"), loaded=False))
    assert asyncio.run(close_during(AsyncLLM.reset_prefix_cache, loaded=True)) is False
    llm = AsyncLLM(chatty)
    asyncio.run(llm.generate("a", SHORT))
    with pytest.raises(HotloopError, match="event loop"):
        asyncio.run(llm.generate("a", SHORT))
    asyncio.run(llm.close())
    assert not is_running(llm._client.pid)


@pytest.mark.parametrize("tool", [{"name": "get weather"}, {}, {"name": "f", "parameters": {"enum": [np.int64(1)]}}])
def test_a_tool_that_could_not_be_called_is_refused(llm, tool):
    with pytest.raises(InputError) as refusal:
        llm.chat(user("Hi"), SHORT, tools=[tool])
    assert refusal.value.param == "tools"


def test_a_failed_start_and_a_lost_engine_raise(chatty):
    async def main():
        with pytest.raises(InputError, match="the model's limit") as refusal:
            async with AsyncLLM(chatty, max_model_len=10**6):
                pass
        assert refusal.value.param == "max_model_len"
        async with AsyncLLM(chatty) as llm:
            with pytest.raises(HotloopError, match="killed"):
                async for _ in llm.stream("a", ENDLESS):
                    if is_running(llm._client.pid):
                        os.kill(llm._client.pid, signal.SIGKILL)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"regex": "[0-9]{3}-[a-c]"}, "[0-9]{3}-[a-c]"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"json": '{"enum": [1, 2]}'}, "1|2"),
        ({"json_object": True}, r"(?s)\{.*"),
        ({"grammar": 'root ::= "a" [0-9] tail\ntail ::= "x" | "y"'}, "a[0-9][xy]"),
        ({"grammar": 'start: "b" DIGIT\nDIGIT: /[0-9]/'}, "b[0-9]"),
    ],
)
def test_structured_outputs(llm, asked, pattern):
    params = SamplingParams(max_tokens=12, seed=1, structured_outputs=StructuredOutputsParams(**asked))
    assert re.fullmatch(pattern, llm.generate("Say:", params)[0].outputs[0].text)
    assert re.fullmatch(pattern, llm.chat(user("Say"), params)[0].outputs[0].content)


@pytest.mark.parametrize(
    "asked",
    [
        {"regex": 5},
        {"regex": "("},
        {"choice": []},
        {"json": {"a": object}},
        {"grammar": "root ::= ("},
        {"regex": "a", "choice": ["b"]},
    ],
)
def test_a_bad_output_format_is_refused(llm, asked):
    with pytest.raises(InputError) as refusal:
        llm.generate("Say:", SamplingParams(max_tokens=3, structured_outputs=StructuredOutputsParams(**asked)))
    assert refusal.value.param == "structured_outputs"


def test_a_call_can_go_back_into_the_conversation(llm):
    tools, params = [{"name": "get_time", "parameters": {"additionalProperties": False}}], SamplingParams(max_tokens=40)
    (call, *_) = llm.chat(user("Time?"), params, tools=tools, tool_choice="required")[0].outputs[0].tool_calls
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    prompt = llm.chat([*user("Time?"), *turns], SamplingParams(max_tokens=1), tools=tools)[0].prompt
    assert '{"name": "get_time", "arguments": {}}' in prompt and "noon" in prompt
