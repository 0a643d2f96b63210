"""Schemas, regexes, forced tool calls and reasoning, mostly on a model whose own choices are noise."""

import json
import re
import threading
from contextlib import closing
from dataclasses import replace

import anthropic
import jsonschema
import openai
import pytest

from hotloop import LLM, SamplingParams, StructuredOutputsParams
from hotloop.config import EngineOptions
from hotloop.engine.engine import Engine
from hotloop.frontend.frontend import Frontend
from hotloop.profiling.benchmark import step_until
from hotloop.structured_output.matcher import GrammarMatcher

from support.checkpoints import VOCABULARY, write_checkpoint
from support.serving import CHAT, CHATML, COMPLETIONS, RESPONSES, Server, user
from support.structured import BOUNDED, TOOLS, answers, calls_of
from support.suites import quick
from support.templates import FAMILIES
from support.tool_formats import GENERIC, HERMES

DIGITS, BLANKS = range(312, 322), [3, 329]  # tokens of the tiny model
SETTINGS = [
    {},
    {"temperature": 1e6},
    {"ignore_eos": True},
    {"min_tokens": 900},
    {"logit_bias": {2: -1e300}},
    {"logit_bias": dict.fromkeys(range(VOCABULARY), -1e300)},
    {"logit_bias": dict.fromkeys([*DIGITS, *BLANKS], 100)},
    {"top_k": 1, "repetition_penalty": 1e-6, "frequency_penalty": -2},
]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: " ".join(settings))
def test_a_bounded_schema_always_finishes(tiny_server, settings):
    for choice in answers(tiny_server, response_format=schema_format(BOUNDED), **settings):
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), BOUNDED)


SETS = {
    "properties": {
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 1}, "uniqueItems": True, "maxItems": 6},
        "all": {"type": "array", "items": {"enum": [1, 11, 111, "1"]}, "uniqueItems": True, "minItems": 4},
        "tenth": {"type": "number", "multipleOf": 0.1, "minimum": 0.25, "maximum": 0.75},
    },
    "required": ["tags", "all", "tenth"],
}


@pytest.mark.parametrize("settings", quick(SETTINGS, SETTINGS[-1]), ids=lambda settings: " ".join(settings))
def test_the_guard_holds_and_streams(tiny_server, settings):
    body = {"guided_json": SETS, **settings}
    texts = [choice["message"]["content"] for choice in answers(tiny_server, **body)]
    for text in texts:
        jsonschema.validate(json.loads(text), SETS)
    body |= {"messages": user("Go"), "temperature": 1, "seed": 1, "n": 4, "max_tokens": 1000, "stream": True} | settings
    chunks = [choice for event in tiny_server.ask(CHAT, **body) for choice in event["choices"]]
    assert texts == ["".join(c["delta"].get("content") or "" for c in chunks if c["index"] == n) for n in range(4)]


@pytest.mark.long
def test_the_guard_gives_the_same_answer_with_drafts_and_in_a_batch(tiny):
    asked = StructuredOutputsParams(json=SETS)
    params = SamplingParams(max_tokens=200, temperature=0, structured_outputs=asked)
    prompt = '{"tags": ["a", "a", "a"], "all": [1, 1, 11, 11], "tenth": 0.3}' * 3
    with LLM(str(tiny), speculative="none") as llm:
        expected = llm.generate(prompt, params)[0].outputs[0].text
    with LLM(str(tiny)) as llm:
        assert [own.outputs[0].text for own in llm.generate([prompt, "x", prompt], params)[::2]] == [expected] * 2
    jsonschema.validate(json.loads(expected), SETS)


def test_regex_choice_and_json_mode(tiny_server, server):
    pattern, texts = r'\d{3}/"[a-c]\n🦩', ["yes", "yes, 🦩", 'say "no"\\\n']
    for options in {"guided_regex": pattern}, {"structured_outputs": {"regex": pattern}}:
        assert all(re.fullmatch(pattern, choice["message"]["content"]) for choice in answers(tiny_server, **options))
    chosen = answers(tiny_server, structured_outputs={"choice": texts}, n=64, temperature=100)
    assert {choice["message"]["content"] for choice in chosen} == set(texts)
    completed = tiny_server.ask(COMPLETIONS, prompt=["a", "b"], guided_json='{"type": "boolean"}')["choices"]
    assert {choice["text"] for choice in completed} <= {"true", "false"}
    asked = user("Give the capital of France in JSON, with the key capital.")
    (choice,) = server.ask(CHAT, messages=asked, response_format={"type": "json_object"}, max_tokens=80)["choices"]
    assert "Paris" in json.loads(choice["message"]["content"]).values()


@pytest.mark.parametrize("text", ["<|im_end|>", "a<|im_start|>b", "<filename>", "é <filename></filename><|im_end|>"])
def test_a_fixed_text_may_spell_a_special_token(server, text):
    def answer(**format):
        (choice,) = server.ask(CHAT, messages=user("Go"), max_tokens=80, **format)["choices"]
        assert choice["finish_reason"] == "stop"
        return choice["message"]["content"]

    assert answer(guided_choice=[text]) == text
    assert json.loads(answer(guided_json={"const": {text: [text]}})) == {text: [text]}
    pattern = "[a-c]" + text.replace("|", "[|]") + "[a-c]"
    assert re.fullmatch(pattern, answer(guided_regex=pattern))


def test_a_forced_call_does_not_start_inside_another(tiny_server):
    def status(start):
        messages = [*user("Go"), {"role": "assistant", "content": start}]
        body = {"tools": TOOLS, "tool_choice": "required", "continue_final_message": True, "max_tokens": 5}
        return tiny_server.send(CHAT, {"messages": messages} | body).status

    assert [status(start) for start in ("Let me look.", '<tool_call>\n{"name": "')] == [200, 400]


def test_what_a_schema_allows_is_not_taken_away(tiny_server):
    parts = [{"properties": {name: {"const": 1}}, "required": [name]} for name in "ab"]
    digits = {"type": "string", "minLength": 50, "maxLength": 50}
    for schema, bias, expected in [
        ({"type": "object", "allOf": parts, "maxProperties": 2}, {}, {"a": 1, "b": 1}),
        (digits, {DIGITS[7]: 100}, "7" * 50),
    ]:
        (choice,) = answers(tiny_server, response_format=schema_format(schema), n=1, logit_bias=bias)
        assert json.loads(choice["message"]["content"]) == expected


CHAIN = {"$defs": {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {}}, "$ref": "#/$defs/0"}
BAD_FORMATS = [
    ({"response_format": schema_format({"type": "array", "uniqueItems": 1})}, "uniqueItems"),
    ({"response_format": schema_format({"$ref": "file:///nowhere.json"})}, "cannot be enforced"),
    ({"response_format": schema_format({"type": "integer", "minimum": 2, "maximum": 1})}, "nsatisfiable"),
    ({"response_format": schema_format(CHAIN)}, "too large or too deep"),
    ({"response_format": schema_format({"const": "a" * 300_000})}, "the limit is 262144"),
    ({"response_format": {"type": "json_schema"}}, "needs a schema"),
    ({"guided_regex": "(a"}, "unclosed group"),
    ({"guided_json": "[" * 9999}, "must hold a JSON schema"),
    ({"guided_choice": []}, "at least one"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "more than one"),
    ({"structured_outputs": {"grammar": "start: A"}}, "unknown name"),
    ({"tool_choice": "required"}, "tools lacks it"),
]


@pytest.mark.parametrize(("options", "cause"), BAD_FORMATS, ids=[cause for _, cause in BAD_FORMATS])
def test_a_bad_format_is_refused_before_a_stream_starts(tiny_server, options, cause):
    reply = tiny_server.send(CHAT, {"messages": user("Go"), "stream": True, **options})
    assert (reply.status, reply.json["error"]["param"]) == (400, *options) and cause in reply.json["error"]["message"]
    assert answers(tiny_server, guided_choice=["fine"])[0]["message"]["content"] == "fine"


def by_choice(deltas):
    return sorted(deltas, key=lambda delta: delta.index)


def test_a_mask_that_is_stuck_holds_up_nobody_and_changes_no_bit(tiny, monkeypatch):
    def request(grammar=None):
        made = Frontend.of(engine).inputs.request(
            "abc", SamplingParams(seed=3, n=2, max_tokens=60, logprobs=1, ignore_eos=True)
        )
        return replace(made, grammar=grammar)

    grammar, released, compute = "start: /[a-z]{99}/", threading.Event(), GrammarMatcher._compute
    with closing(Engine(str(tiny), EngineOptions(kv_swap_gb=0, speculative="none"))) as engine:
        expected = [next(engine.complete([request(source)])).deltas for source in (None, grammar)]

        def stuck(matcher, *arguments):
            return (matcher._read != 5 or released.wait()) and compute(matcher, *arguments)

        monkeypatch.setattr(GrammarMatcher, "_compute", stuck)
        with engine.submitted([request(grammar)]) as (held,):
            try:
                step_until(engine, held, 10)
                assert next(engine.complete([request()])).deltas == expected[0] and len(held.deltas) == 10
            finally:
                released.set()
            step_until(engine, held, 120)
    assert by_choice(held.deltas) == by_choice(expected[1])


def test_a_loose_tools_schema_is_enforced_as_far_as_it_can_be(tiny_server):
    properties = {
        "a": {"type": "string", "pattern": "^(?!x)\\b", "maxLength": 2, "format": "odd"},
        "b": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "c": {"type": "number", "minimum": -1.797e308, "multipleOf": 1e-12},
    }
    tools = [{"function": {"name": "f", "parameters": {"properties": properties, "required": [*"abc"]}}}]
    for choice in answers(tiny_server, tools=tools, tool_choice=tools[0], stop=["\n", "a"]):
        assert choice["finish_reason"] == "tool_calls" and [*calls_of(choice["message"])[0][1]] == [*"abc"]


@pytest.mark.parametrize("family", quick(FAMILIES[:6], FAMILIES[0]), ids=lambda family: family[0].name)
def test_calls_in_each_format(family, tmp_path):
    """Markers are special tokens, as in the real tokenizers. The generic format has none."""
    format, source = family
    markers = [] if format is GENERIC else [*format.markers, *["<think>", "</think>"] * (format is HERMES)]
    model = write_checkpoint(tmp_path, vocab_size=VOCABULARY + 5, max_position_embeddings=4096)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for token, text in enumerate(markers, VOCABULARY):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token, "content": text})
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "chat_template.jinja").write_text(source)
    hot = {"tools": TOOLS, "temperature": 100, "n": 12, "max_tokens": 2000}
    with Server(model) as server, openai.OpenAI(base_url=server.url + "/v1", api_key="none") as client:
        plain = answers(server, tool_choice="required", **hot)
        with client.chat.completions.stream(
            model="", messages=user("Go"), seed=1, tool_choice="required", **hot
        ) as stream:
            chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
            streamed = stream.get_final_completion().to_dict()["choices"]
        # Whichever choice has the first token, all open first and in order.
        assert [(n, chunk.index) for n, chunk in enumerate(chunks) if chunk.delta.role] == [*enumerate(range(12))]
        single = answers(server, tool_choice="required", parallel_tool_calls=False, **hot)
        named = answers(server, tool_choice={"type": "function", "function": {"name": "get_time"}}, **hot)
        thoughtful = {
            "logit_bias": {VOCABULARY + 2: 100, VOCABULARY + 3: -100, 255: 20}
        }  # a byte of a longer character
        (bounded,) = answers(server, guided_choice=["no"], max_tokens=64, n=1, **thoughtful)
        assert bounded["message"]["content"] == "no" and ("reasoning" in bounded["message"]) == (format is HERMES)
        either = answers(server, guided_choice=["no"], **hot | {"n": 32})
    assert {(choice["finish_reason"], choice["message"]["content"]) for choice in plain} == {("tool_calls", None)}
    calls = [calls_of(choice["message"]) for choice in plain]
    assert calls == [calls_of(choice["message"]) for choice in streamed] and max(map(len, calls)) > 1
    assert {name for made in calls for name, _ in made} == {"get", "get_time"}
    assert {len(choice["message"]["tool_calls"]) for choice in single} == {1}
    assert all(calls_of(choice["message"]) == [("get_time", {})] for choice in named)
    assert {choice["message"]["content"] for choice in either} == {"no", None}
    assert any("reasoning" in choice["message"] for choice in plain) == (format is HERMES)


def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call(server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    begun = [*user("Say the next tag."), {"role": "assistant", "content": "<tool_call>"}] * 3 + user(
        "Say the next tag."
    )
    (called,) = server.ask(CHAT, messages=begun, tools=strict, max_tokens=60)["choices"]
    assert calls_of(called["message"])[0][0] == "get"
    free = {"messages": user("What is the capital of France?"), "max_tokens": 8}
    assert server.ask(CHAT, **free, tools=strict)["choices"] == server.ask(CHAT, **free, tools=TOOLS[:1])["choices"]


@pytest.fixture(scope="module")
def thinker(chatty, tmp_path_factory):
    template = tmp_path_factory.mktemp("thinker") / "template.jinja"
    template.write_text(CHATML + "{{ '<think>\\n' + ('</think>' if enable_thinking is false else '') }}")
    with Server(chatty, "--chat-template", template) as running:
        yield running


def test_reasoning_then_an_answer_in_each_protocol(thinker):
    shared = {"seed": 5, "temperature": 1}
    schema = {"type": "json_schema", "schema": {"const": "done"}}
    chat = {"messages": user("Go"), "max_tokens": 200, "response_format": schema, **shared}
    message = thinker.ask(CHAT, **chat)["choices"][0]["message"]
    thought, deltas = message["reasoning"], [e["choices"][0]["delta"] for e in thinker.ask(CHAT, stream=True, **chat)]
    assert 0 < len(thought) <= 16 and (message["reasoning_content"], message["content"]) == (thought, '"done"')
    for name in "reasoning", "reasoning_content", "content":
        assert "".join(delta.get(name, "") for delta in deltas) == message[name]
    assert "reasoning" not in thinker.ask(CHAT, **chat, reasoning_effort="none")["choices"][0]["message"]

    events = thinker.ask(RESPONSES, input="Go", max_output_tokens=200, text={"format": schema}, stream=True, **shared)
    output = [(item["type"], item["content"][0]["text"]) for item in events[-1]["response"]["output"]]
    assert output == [("reasoning", thought), ("message", '"done"')]
    assert "".join(e["delta"] for e in events if e["type"] == "response.reasoning_text.delta") == thought

    asked = {"model": "", "messages": user("Go"), "max_tokens": 200, "output_config": {"format": schema}}
    asked["thinking"] = {"type": "adaptive"}
    with anthropic.Anthropic(base_url=thinker.url, api_key="none") as claude:
        with claude.messages.stream(**asked, extra_body=shared) as stream:
            both = stream.get_final_message(), claude.messages.create(**asked, extra_body=shared)
    assert [(m.content[0].thinking, m.content[1].text) for m in both] == [(thought, '"done"')] * 2


def test_a_call_that_is_cut_short_agrees_in_anthropics_stream(tiny_server):
    schema = {"properties": {"a": {"const": 1}, "b": {"const": "text"}}, "required": ["a", "b"]}
    asked = {"model": "", "messages": user("Go"), "tools": [{"name": "f", "input_schema": schema}]}
    asked |= {"tool_choice": {"type": "any"}, "extra_body": {"temperature": 0}}
    inputs = []
    with anthropic.Anthropic(base_url=tiny_server.url, api_key="none") as claude:
        for limit in range(30, 66, 2):
            with claude.messages.stream(**asked, max_tokens=limit) as stream:
                both = stream.get_final_message(), claude.messages.create(**asked, max_tokens=limit)
            streamed, plain = ([getattr(b, "text", None) or b.input for b in m.content] for m in both)
            assert streamed == plain
            inputs += plain
    assert isinstance(inputs[0], str) and {"a": 1} in inputs and {"a": 1, "b": "text"} in inputs
