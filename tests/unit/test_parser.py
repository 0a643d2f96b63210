"""Answers split into reasoning, text and calls, the same wherever they are cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.chat.parser import Parser, ParserConfig
from hotloop.chat.reasoning import THINK_AND_RESPONSE, THINK_BRACKETS, THOUGHT_PROCESS

from support.parsing import at_every_cut, call, parse
from support.tool_calls import section
from support.tool_formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    FUNCTOOLS,
    GENERIC,
    GRANITE,
    HERMES,
    KIMI,
    LFM2,
    LLAMA,
    MISTRAL,
    MISTRAL_ARGS,
    NEMOTRON,
    PHI,
    PYTHONIC,
)

FORMATS = [HERMES, GENERIC, LLAMA, MISTRAL, MISTRAL_ARGS, GRANITE, PHI, FUNCTOOLS, PYTHONIC]
FORMATS += [DEEPSEEK_V3, DEEPSEEK_V31, KIMI, LFM2, NEMOTRON]
SCHEMAS = {"f": {}, "get-time": {}}


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_each_format_reads_what_it_writes(format):
    awkward = {"a": ['Köln }" \\', {"b": None}], "c": "'), g()] ```" + "".join(format.markers)}
    text = "<think>\nHm.\n</think>\n\n" + format.write([("f", awkward), ("get-time", {})])
    first = [("reasoning", "Hm."), *call("f", json.dumps(awkward, ensure_ascii=False))]
    assert at_every_cut(ParserConfig("maybe", format, schemas=SCHEMAS), text) == first + call("get-time", "{}")
    assert at_every_cut(ParserConfig("maybe", format, schemas=SCHEMAS, parallel=False), text) == first


TAGGED = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
CASES = [
    (HERMES, f"Sure.\n\n{TAGGED}\nDone. ", [("text", "Sure."), *call("f", '{"a": 1}'), ("text", "Done. ")]),
    (HERMES, '<tool_call>{"arguments": {"a": 1}, "id": [1], "name": "f"}', call("f", '{"a": 1}')),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', call("f", '{"a": 1}')),
    (HERMES, '<tool_call>{"name": "unknown", "arguments": null}</tool_call>', call("unknown", "{}")),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cut', call("f", '{"a": "cut')),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": [1}</tool_call>', call("f", '{"a": [1}')),
    (HERMES, "Use  <tool_call> tags, or <tool", None),
    (HERMES, '<tool_call>{"name": "a b", "arguments": {}}</tool_call>', None),
    (HERMES, '<tool_call>{"name": "\\ud800"}', None),
    (HERMES, '<tool_call>{"name": "f', None),
    (HERMES, " \n", None),
    (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', call("f", "{}")),
    (LLAMA, ' {"name": "Ada", "parameters": {}} ', None),
    (LLAMA, 'As in {"name": "f", "parameters": {}}', None),
    (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "123456789"}]', call("f", "{}")),
    (MISTRAL_ARGS, "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}", call("f", "{}")),
    (MISTRAL_ARGS, "[TOOL_CALLS]f {}", None),
    (GRANITE, "<|tool_call|>[]", None),
    (PHI, '<|tool_call|>{"name": "f", "arguments": {}}<|/tool_call|>Done.', [*call("f", "{}"), ("text", "Done.")]),
    (FUNCTOOLS, "Use functools[0] or functools.cache", None),
    (LLAMA, "[f(a=1), get-time()]", call("f", '{"a": 1}') + call("get-time", "{}")),
    (LLAMA, "<|python_tag|>[f(a='x')]", call("f", '{"a": "x"}')),
    (LLAMA, "[g(a=1)]", None),
    (PYTHONIC, "<|python_start|>[f()]<|python_end|>", call("f", "{}")),
    (
        PYTHONIC,
        "Well.\n\n[ f( a = 1, ),\n]\n[f()] So.",
        [("text", "Well."), *call("f", '{"a": 1}'), *call("f", "{}"), ("text", "So.")],
    ),
    (
        PYTHONIC,
        "[f(a=(1, None), b={'c': [True,]}, d=New York)]",
        call("f", '{"a": [1, null], "b": {"c": [true]}, "d": "New York"}'),
    ),
    (
        PYTHONIC,
        r"[f(a='\'\x41\ud83d\ude00\ud83d\d\u12', b='')]",
        call("f", '{"a": "\'A\U0001f600\ufffd\\\\d\\\\u12", "b": ""}'),
    ),
    (PYTHONIC, '[f(a="""say "hi"\n""")]', call("f", r'{"a": "say \"hi\"\n"}')),
    (PYTHONIC, "[f(a=[1, 'cut", call("f", '{"a": [1, "cut')),
    (PYTHONIC, "[f(a=1, 2)]", [*call("f", '{"a": 1}'), ("text", ", 2)]")]),
    (PYTHONIC, "[f(x) for x in y]\n[1, 2] and [f(a=1)]", None),
    (MISTRAL_ARGS, "<think>Hm.[TOOL_CALLS]f[ARGS]{}", [("reasoning", "Hm."), *call("f", "{}")]),
    (MISTRAL_ARGS, "<think>[TOOL_CALLS]g[ARGS]{}", [("reasoning", "[TOOL_CALLS]g[ARGS]{}")]),
    (NEMOTRON, 'So.\n<TOOLCALL>[{"name": "f", "arguments": "{}"}]</TOOLCALL>\n', [("text", "So."), *call("f", "{}")]),
    (DEEPSEEK_V3, section(DEEPSEEK_V3, "«(function|f\n```json\n{}\n```)\n(g|{})»"), call("f", "{}") + call("g", "{}")),
    (DEEPSEEK_V31, section(DEEPSEEK_V3, "So.«(function|{})»"), [("text", "So."), *call("function", "{}")]),
    (DEEPSEEK_V31, section(DEEPSEEK_V3, '«(f|{"a": "cut'), call("f", '{"a": "cut')),
    (DEEPSEEK_V31, section(DEEPSEEK_V3, "«(f|none)»"), None),
    (KIMI, section(KIMI, "« ( functions.a.b:c:12 | {} ) (f:0|{}»"), call("a.b:c", "{}") + call("f", "{}")),
    (KIMI, section(KIMI, "(functions.f:0|{})Done."), [*call("f", "{}"), ("text", "Done.")]),
    (KIMI, section(KIMI, "<think>Hm.«(functions.f:0|{})»"), [("reasoning", "Hm."), *call("f", "{}")]),
    (KIMI, section(KIMI, "<think>Hm.(f:0|{}(f:1|{}"), [("reasoning", "Hm."), *call("f", "{}") * 2]),
    (KIMI, section(KIMI, "«(functions.f:0{})»"), None),
    (LFM2, "<|tool_call_start|>[g(a=true)]<|tool_call_end|>So.", [*call("g", '{"a": true}'), ("text", "So.")]),
    (LFM2, "<|tool_call_start|>[f()]<|tool_call_end|>[f()]<|tool_call_end|>", call("f", "{}")),
    (
        LFM2,
        "<|tool_call_start|>[f(a='print('it's', 1)', b='\n')]",
        call("f", """{"a": "print('it's', 1)", "b": "\\n"}"""),
    ),
    (LFM2, "<|tool_call_start|>[f(a='x')<|tool_call_end|>", call("f", '{"a": "x"}')),
    (LFM2, "[f(a=1)]", None),
    (None, TAGGED, None),
]


@pytest.mark.parametrize(("format", "text", "expected"), CASES)
def test_what_models_really_write(format, text, expected):
    config = ParserConfig("maybe", format, schemas=SCHEMAS) if format else ParserConfig("maybe", HERMES)
    assert at_every_cut(config, text) == (expected or [("text", text)])


def test_reasoning():
    assert at_every_cut(ParserConfig("begun"), "\nA < b\n</think>\n\nYes") == [("reasoning", "A < b"), ("text", "Yes")]
    assert at_every_cut(ParserConfig("maybe"), "<think>cut </thi") == [("reasoning", "cut </thi")]
    assert at_every_cut(ParserConfig("maybe"), "<think>\n\n</think>\n\nYes") == [("text", "Yes")]
    for config, text in (
        (ParserConfig("maybe"), "I <think>"),
        (ParserConfig("maybe"), " <thi"),
        (ParserConfig(), "<think>a</think>"),
    ):
        assert at_every_cut(config, text) == [("text", text)]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (THINK_BRACKETS, "[THINK]Hm.[/THINK]Yes"),
        (THINK_AND_RESPONSE, "<think>Hm.</think>\n<response>\nYes\n</response>\n"),
        (THINK_AND_RESPONSE, "<think>Hm.</think>Yes"),
        (THOUGHT_PROCESS, "Here is my thought process:\nHm.\n\nHere is my response:\nYes"),
    ],
)
def test_other_markers_of_reasoning(format, text):
    config = ParserConfig("maybe", reasoning_format=format)
    assert at_every_cut(config, text) == [("reasoning", "Hm."), ("text", "Yes")]
    assert at_every_cut(config, "Here is <response>a</response>") == [("text", "Here is <response>a</response>")]


def test_text_that_a_grammar_decided_is_left_alone():
    config = ParserConfig("begun", HERMES, schemas=SCHEMAS, structured=True)
    assert at_every_cut(config, f"</think>\n\n Use {TAGGED} ") == [("text", f" Use {TAGGED} ")]
    assert at_every_cut(config, f"</think>{TAGGED}") == call("f", '{"a": 1}')


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = Parser(ParserConfig("maybe", HERMES, schemas=SCHEMAS))
    assert parser.push("Hello <to") == [("text", "Hello")]
    assert parser.push('ol_call>{"name": "f", "arguments": {"a') == call("f", '{"a')


SCRAPS = [*'{}[],:;"\\< \nf', '"name"', '"f"', '"arguments"', '{"name": "f", "arguments": ', "<think>", "</think>"]
SCRAPS += ["[f(", "a=", *"()'1", "\\u", "function", "```json", "f:0"]
SCRAPS += [marker for format in FORMATS for marker in format.markers]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FORMATS), st.sampled_from(["never", "maybe", "begun"]), st.lists(st.sampled_from(SCRAPS)))
def test_any_text_parses_alike_wherever_it_is_cut(format, thinking, scraps):
    text, config = format.head + "".join(scraps), ParserConfig(thinking, format, schemas=SCHEMAS)
    assert parse(config, [*text, ""]) == parse(config, [text]) == parse(config, [format.head, *scraps])


def test_granite_may_spell_its_marker_without_bars():
    text = '<tool_call>[{"arguments": {"a": 1}, "name": "f"}]'
    assert at_every_cut(ParserConfig("never", GRANITE, schemas=SCHEMAS), text) == call("f", '{"a": 1}')


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(LITERALS)
def test_a_pythonic_value_is_read_as_python_and_json_spell_it(value):
    for spelled in repr(value), ascii(value), json.dumps(value):
        _, (_, arguments) = parse(ParserConfig("never", PYTHONIC, schemas=SCHEMAS), [*f"[f(a={spelled})]"])
        assert json.loads(arguments) == {"a": value}
