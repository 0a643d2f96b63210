"""The real SDKs against a real server."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from hotloop import SamplingParams

from support.checkpoints import REAL
from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user

QUESTION = user("Name the capital of France.")  # each token of the answer wins by far, so no rounding changes it
GREEDY = {"model": "smol", "temperature": 0}
CLAUDE = {"model": "smol", "max_tokens": 80, "extra_body": {"temperature": 0}}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Köln", "Köln 🦩"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells a city's weather."}
RESULT = "It is 31 degrees."


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    large: bool


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as made:
        yield made


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as made:
        yield made


@pytest.fixture(scope="module")
def expected(llm):
    return llm.chat(QUESTION, SamplingParams(temperature=0, logprobs=2))[0]


def test_chat_equals_the_python_api_streamed_or_not(client, expected):
    options, output = GREEDY | {"messages": QUESTION, "logprobs": True, "top_logprobs": 2}, expected.outputs[0]
    plain = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for answer in plain, streamed:
        (choice,) = answer.choices
        assert (choice.message.content, choice.finish_reason) == (output.text, "stop")
        assert sum(entry.logprob for entry in choice.logprobs.content) == output.cumulative_logprob
        assert answer.usage.total_tokens == len(expected.prompt_token_ids) + len(output.token_ids)
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32 and streamed.model == "smol"


def test_responses_equal_the_python_api_streamed_or_not(client, expected):
    plain = client.responses.create(**GREEDY, input=QUESTION[0]["content"])
    with client.responses.stream(**GREEDY, input=QUESTION) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        streamed = stream.get_final_response()
    assert plain.output_text == streamed.output_text == text == expected.outputs[0].text
    assert (streamed.status, streamed.usage.input_tokens_details.cached_tokens) == ("completed", 32)
    cut = client.responses.create(**GREEDY, input=QUESTION, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )


def test_messages_equal_the_python_api_streamed_or_not(claude, expected):
    plain = claude.messages.create(**CLAUDE, messages=QUESTION)
    with claude.messages.stream(**CLAUDE, messages=QUESTION) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    assert plain.content[0].text == streamed.content[0].text == text == expected.outputs[0].text
    count = claude.messages.count_tokens(model="smol", messages=QUESTION).input_tokens
    assert (streamed.stop_reason, streamed.usage.cache_read_input_tokens) == ("end_turn", 32)
    assert streamed.usage.input_tokens + 32 == count == len(expected.prompt_token_ids)

    begun = [*QUESTION, {"role": "assistant", "content": "The capital"}]
    stopped = claude.messages.create(**CLAUDE, messages=begun, stop_sequences=["Paris"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        " of France is ",
        "stop_sequence",
        "Paris",
    )


def test_typed_parsing(client, claude):
    parsed = [
        client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=Capital).choices[0].message.parsed,
        client.responses.parse(**GREEDY, input=QUESTION, text_format=Capital).output_parsed,
        claude.messages.parse(**CLAUDE, messages=QUESTION, output_format=Capital).parsed_output,
    ]
    with client.chat.completions.stream(**GREEDY, messages=QUESTION, response_format=Capital) as stream:
        parsed.append(stream.get_final_completion().choices[0].message.parsed)
    assert parsed[0].city == "Paris" and parsed == parsed[:1] * 4


def test_a_tool_round_trip_in_chat(client, server):
    tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}]
    options = GREEDY | {"messages": user("How warm is it in Köln?"), "tools": tools, "tool_choice": "required"}
    options["parallel_tool_calls"] = False
    with client.chat.completions.stream(**options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (choice,) = stream.get_final_completion().choices
    first = next(call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    assert (first.index, first.id[:5], first.type, first.function.name) == (0, "call_", "function", "weather")
    (call,), (plain,) = choice.message.tool_calls, client.chat.completions.create(**options).choices
    assert json.loads(call.function.arguments) == {"city": "Köln"}
    assert plain.message.tool_calls[0].function.arguments == call.function.arguments
    assert (
        (choice.finish_reason, choice.message.content)
        == (plain.finish_reason, plain.message.content)
        == ("tool_calls", None)
    )

    history = [
        *options["messages"],
        plain.message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": RESULT},
    ]
    answer = client.chat.completions.create(**GREEDY, messages=history, tools=tools, tool_choice="none", max_tokens=40)
    assert "31" in answer.choices[0].message.content
    prompt = server.ask("/detokenize", tokens=server.ask("/tokenize", messages=history, tools=tools)["tokens"])[
        "prompt"
    ]
    assert '"arguments": {"city": "Köln"}' in prompt


def test_a_tool_round_trip_in_responses(client):
    tools = [
        {"type": "function", "parameters": SCHEMA, **WEATHER},
        {"type": "web_search"},
        {"type": "custom", "name": "x"},
    ]
    items = user("How warm is it in Köln?")
    with client.responses.stream(
        **GREEDY, input=items, tools=tools, tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        arguments = "".join(e.delta for e in stream if e.type == "response.function_call_arguments.delta")
        (call,) = stream.get_final_response().output
    assert (call.name, call.arguments, json.loads(arguments)) == ("weather", arguments, {"city": "Köln"})
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert (
        "31"
        in client.responses.create(
            **GREEDY, input=items, tools=tools, tool_choice="none", max_output_tokens=40
        ).output_text
    )


def test_a_tool_round_trip_in_messages(claude):
    options, turns = CLAUDE | {"tools": [WEATHER | {"input_schema": SCHEMA}]}, user("How warm is it in Köln?")
    one = {"type": "any", "disable_parallel_tool_use": True}
    with claude.messages.stream(**options, messages=turns, tool_choice=one) as stream:
        streamed = stream.get_final_message()
    plain = claude.messages.create(**options, messages=turns, tool_choice={"type": "tool", "name": "weather"})
    for message in streamed, plain:
        assert (message.stop_reason, [block.input for block in message.content]) == ("tool_use", [{"city": "Köln"}])
    result = {"type": "tool_result", "tool_use_id": plain.content[0].id, "content": [{"type": "text", "text": RESULT}]}
    turns += [{"role": "assistant", "content": plain.content}, *user([result])]
    assert "31" in claude.messages.create(**options, messages=turns, tool_choice={"type": "none"}).content[0].text


def test_every_body_and_event_fits_the_sdks_own_types(server):
    chat, cut = {"messages": QUESTION, "max_tokens": 30}, {"input": QUESTION, "max_output_tokens": 30}
    offers = {
        CHAT: {"tools": [{"function": WEATHER}], "tool_choice": "required"},
        RESPONSES: {"tools": [{"type": "function", **WEATHER}], "tool_choice": "required"},
        MESSAGES: {"tools": [WEATHER | {"input_schema": {}}], "tool_choice": {"type": "any"}},
    }
    for path, body, whole, event in [
        (CHAT, chat, ChatCompletion, ChatCompletionChunk),
        (RESPONSES, cut, Response, ResponseStreamEvent),
        (MESSAGES, chat, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    ]:
        for asked in body, body | offers[path]:
            whole.model_validate(server.ask(path, **asked))
            assert len(pydantic.TypeAdapter(list[event]).validate_python(server.ask(path, **asked, stream=True))) >= 3


def test_completions_as_lm_eval_asks_for_them(server, llm):
    prompts = [[504, 2240, 314], [2240, 504]]
    scored = llm.generate([{"prompt_token_ids": p} for p in prompts], SamplingParams(max_tokens=1, prompt_logprobs=1))
    for extra in 0, 1:
        answer = server.ask(COMPLETIONS, prompt=prompts, echo=True, logprobs=1, max_tokens=extra)
        assert answer["usage"]["completion_tokens"] == 2 * extra
        for choice, result in zip(answer["choices"], scored, strict=True):
            arrays, pairs = choice["logprobs"], zip(result.prompt_logprobs, result.prompt_token_ids, strict=True)
            assert {len(values) for values in arrays.values()} == {len(result.prompt_token_ids) + extra}
            assert arrays["token_logprobs"][: -extra or None] == [entry and entry[t].logprob for entry, t in pairs]
    Completion.model_validate(server.ask(COMPLETIONS, prompt="Snow", max_completion_tokens=2, logprobs=2))


def test_offsets_index_the_text(server):
    (choice,) = server.ask(COMPLETIONS, prompt="Köln 🦩 is", echo=True, logprobs=0, max_tokens=4)["choices"]
    pairs = list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert all(choice["text"].startswith(token, offset) for token, offset in pairs if "\ufffd" not in token)


def test_continuous_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = server.ask(COMPLETIONS, prompt="Snow is", max_tokens=3, stream=True, stream_options=options)
    assert [(e["usage"]["completion_tokens"], len(e["choices"])) for e in events] == [(1, 1), (2, 1), (3, 1), (3, 0)]


def test_claude_codes_billing_header_does_not_spoil_the_cache(claude):
    def cached(stamp):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", "Be kind. " * 30)
        ]
        return claude.messages.create(**CLAUDE | {"max_tokens": 1}, system=system, messages=QUESTION).usage

    assert (cached(1).cache_read_input_tokens, cached(2).cache_read_input_tokens) == (0, 96)


def test_the_other_routes(server, client, claude, expected):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("smol", 8192), (REAL, 8192)]
    assert client.models.retrieve(REAL).id == REAL and claude.models.retrieve("smol").display_name == "smol"
    with pytest.raises(openai.NotFoundError, match="ask for 'smol'"):
        client.chat.completions.create(model="other", messages=QUESTION)
    assert server.ask("/tokenize", messages=QUESTION)["tokens"] == expected.prompt_token_ids
    tokens = server.ask("/tokenize", prompt="Köln<|im_end|>", add_special_tokens=False)["tokens"]
    assert server.ask("/detokenize", tokens=tokens)["prompt"] == "Köln<|im_end|>"
    assert server.send("/tokenizer_info").json["eos_token"] == "<|im_end|>"
    assert server.send("/health")[::2] == (200, b'{"status":"ok"}')


def test_salts_and_resets(tiny_server):
    def cached(**extra):
        usage = tiny_server.ask(COMPLETIONS, prompt=[9] * 70, max_tokens=1, **extra)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 64, 0, 64]
    tiny_server.wait_until_idle()
    assert tiny_server.send("/reset_prefix_cache", b"").json == {"success": True} and cached() == 0
