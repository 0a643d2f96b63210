"""Calls in tags, Gemma 4's calls, and messages with headers, read alike wherever they are cut."""

import json
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.chat.parser import Parser, ParserConfig
from hotloop.chat.reasoning import ReasoningTracker

from support.formats import named
from support.parsing import at_every_cut, call, parse
from support.tool_calls import atem, gemma, glm, harmony, muse, xml
from support.tool_formats import GEMMA, GLM45, GLM47, HARMONY, MUSE, QWEN_XML

FORMATS = [QWEN_XML, GEMMA, HARMONY, GLM45, GLM47, MUSE]
SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/code"},
        "codes": {"type": "array", "items": {"$ref": "#/$defs/code"}},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"code": {"enum": ["1", "2"]}},
}


def config_of(format, thinking="maybe", **changes):
    tools = {"schemas": {"f": SCHEMA, "get-time": {}}}
    reasoning = format.reasoning_format
    return ParserConfig(thinking, format, **tools, reasoning_format=reasoning, in_header=reasoning.headed, **changes)


def f(**arguments):
    return call("f", json.dumps(arguments, ensure_ascii=False))


@pytest.mark.parametrize("format", FORMATS, ids=named)
def test_each_format_reads_what_it_writes(format):
    text = '\n Köln }" \\ </parameter>, </function> <tool_call|> <|end|> </arg_value> </atem:parameter> <|eom|>\n'
    awkward = {"a": [text, {"b: c": None, "d": [-1.5e-9, {}]}], "b": False, "n": 7, "s": text}
    written = format.write([("f", awkward), ("get-time", {})])
    assert at_every_cut(config_of(format), written) == f(**awkward) + call("get-time", "{}")
    assert at_every_cut(config_of(format, parallel=False), written) == f(**awkward)


THOUGHT, YES = ("reasoning", "Hm."), ("text", "Yes")
CASES = {
    QWEN_XML: [
        (xml(s=123, n=123, b=True, code=1), f(s="123", n=123, b=True, code="1")),
        (xml(s="null", maybe=None, codes='["1"]', loop=1), f(s="null", maybe=None, codes=["1"], loop=1)),
        (xml(maybe=5, n="many", b="NaN", other="[1", s=""), f(maybe="5", n="many", b="NaN", other="[1", s="")),
        (f"<think>Hm.</think>\n\nYes\n\n{xml()}\nYes", [THOUGHT, YES, *f(), YES]),
        (f"<think>Hm.\n{xml(n=1)}</think>", [THOUGHT, *f(n=1)]),
        ("<think>A <tool_call>, then</think>Yes", [("reasoning", "A <tool_call>, then"), YES]),
        ("Yes\n" + xml(n=1).removeprefix("<tool_call>"), [YES, *f(n=1)]),
        ("<tool_call><function=f><parameter=s>a</parameter><parameter=n>1</function></tool_call>", f(s="a", n=1)),
        ("<tool_call><function=g><parameter=s>a</parameter></tool_call>", call("g", '{"s": "a"}')),
        ("<tool_call><function=f><parameter=n>1</parameter><parameter=>Yes", [*f(n=1), ("text", "<parameter=>Yes")]),
        ("<tool_call><function=f><parameter=s>\nrm -r /", call("f", '{"s": "rm -r /')),
        ("<tool_call><function=f><parameter=codes>\n[1,", call("f", '{"codes": [1,')),
        ("<tool_call>\n<function=f", None),
        ("<tool_call>\n<function=f>\nno tags</function>", None),
        ('<tool_call>{"name": "f"}</tool_call>', None),
        ("#include <functional> <function=g></function>", None),
    ],
    GEMMA: [
        (gemma("{s:123,n:'123',b:true,codes:[1,'2']}"), f(s="123", n=123, b=True, codes=["1", "2"])),
        (gemma('{ maybe : None, \'a\': {"b": "c,}"}, d: e f, }'), f(maybe=None, a={"b": "c,}"}, d="e f")),
        (f"<|channel>thought\nHm.\n<channel|>Yes{gemma('{}')}", [THOUGHT, YES, *f()]),
        (f"<|channel>thought\nHm.{gemma('{}')}", [THOUGHT, *f()]),
        ("<|channel><|channel>thought<channel|>Yes<|channel>thought\nHm.<channel|><channel|>", [YES, THOUGHT]),
        ("<|channel>thought\nHm.", [THOUGHT]),
        (gemma("{a:[1,{b:2"), f(a=[1, {"b": 2}])),
        (gemma("{n:1,Yes}"), [*f(n=1), ("text", ",Yes}<tool_call|>")]),
        ('<|tool_call>call:f{s:<|"|>rm -r /', call("f", '{"s": "rm -r /')),
        ("<|tool_call>call:f{b:true,n:12", call("f", '{"b": true,n:12')),
        ("<|tool_call>call:f", None),
        ("<|tool_call>f{}<tool_call|>", None),
    ],
    HARMONY: [
        (harmony("#analysis:Hm.$^assistant#final:Yes<|return|>"), [THOUGHT, YES]),
        (harmony("#analysis:Hm.$^assistant#commentary to=functions.f %json:{}<|call|>"), [THOUGHT, *f()]),
        (harmony("#commentary:Yes$^assistant to=functions.f#commentary json:{}"), [YES, *f()]),
        (harmony(" to=functions.g#analysis%json: {}"), call("g", "{}")),
        (harmony("#commentary to=f:{}"), f()),
        (harmony("#commentary to=assistant#analysis:Hm.^assistant#final %json:Yes"), [THOUGHT, YES]),
        (harmony("#commentary:Yes$^assistant#final:Yes\n"), [("text", "Yes\n\nYes\n")]),
        (harmony("#analysis to=python code:1 + 1<|call|>"), [("reasoning", "to=python 1 + 1")]),
        (harmony("#commentary to=functions.f:Yes"), [("text", "to=functions.f Yes")]),
        (harmony("#commentary to=functions.f %js"), [("text", " to=functions.f ")]),
        (harmony('#commentary to=functions.f:{"s'), call("f", '{"s')),
        (harmony("#analysis:Hm.$^assistant#fin"), [THOUGHT]),
        (harmony("#final Yes, it is.$"), [("text", " Yes, it is.")]),
        ("to be, or <|not|> to be", None),
    ],
    GLM47: [
        (glm("[s:123][n:123][b:true][maybe:null]"), f(s="123", n=123, b=True, maybe=None)),
        (f"<think>Hm.</think>Yes{glm('')}{glm('[s:]')}", [THOUGHT, YES, *f(), *f(s="")]),
        (f"<think>Hm.{glm('[n:1]')}", [THOUGHT, *f(n=1)]),
        (glm("\n[s:\n a\n]\n[n: 1]\n").replace("><arg_value>", ">\n<arg_value>"), f(s="\n a\n", n=1)),
        (glm("[s:</tool_call><arg_key>]"), f(s="</tool_call><arg_key>")),
        (glm("[n:1][Yes"), [*f(n=1), ("text", "<arg_key>Yes</tool_call>")]),
        ("<tool_call>f<arg_key>s</arg_key><arg_value>rm -r /", call("f", '{"s": "rm -r /')),
        ("<tool_call>f", None),
        ("A <tool_call> is a tag", None),
    ],
    MUSE: [
        (muse(" to=self#Hm.$ to=user#Yes<|eot|>"), [THOUGHT, YES]),
        (muse("#Yes"), [YES]),
        (muse(" to=self#Hm.$ to=self#Go to=it"), [("reasoning", "Hm.\n\nGo to=it")]),
        (muse(f" to=user#Yes$ to=f#{atem('f', s=123, n=1)}$ to=f#{atem('f')}"), [YES, *f(s="123", n=1), *f()]),
        (muse(f" to=f#{atem('f', 'g', n=1)}"), f(n=1) + call("g", '{"n": 1}')),
        (muse(f" to=f.f#{atem('f.f', s=' a ')}"), f(s=" a ")),
        (muse(f" to=self#Hm.to=f#{atem('f')}"), [THOUGHT, *f()]),
        (muse(f" to=self#{atem('f')}$ to=user#{atem('f')}"), [("reasoning", atem("f")), ("text", atem("f"))]),
        (muse(" to=f#Yes"), [("text", "to=f Yes")]),
        (muse(f" to=f#{atem('f', s='rm -r /|')}").partition("/|")[0], call("f", '{"s": "rm -r ')),
    ],
}


@pytest.mark.parametrize(("format", "text", "expected"), [(k, *case) for k in CASES for case in CASES[k]], ids=named)
def test_what_models_really_write(format, text, expected):
    assert at_every_cut(config_of(format), text) == (expected or [("text", text)])


def test_markers_are_read_without_tools_and_with_reasoning_off():
    def bare(format):
        return replace(config_of(format, "never"), schemas={})

    assert at_every_cut(bare(GEMMA), "\n<|channel>thought\n<channel|>Yes<channel|>") == [YES]
    assert at_every_cut(bare(HARMONY), harmony(" to=functions.f#commentary:{}")) == [("text", "to=functions.f {}")]
    assert at_every_cut(replace(bare(HARMONY), in_header=False), harmony("to=x$")) == [("text", "to=x")]


@pytest.mark.parametrize("between", ["$ ", " "])
def test_the_engine_knows_where_muse_glimmers_reasoning_ends(between):
    tracker = ReasoningTracker(config_of(MUSE).reasoning())
    assert not any(is_answer for is_answer, _ in tracker.push(muse(" to=self#Hm."))) and tracker.is_thinking
    parts = tracker.push(muse(f"{between}to=user#Yes"), last=True)
    assert [text for is_answer, text in parts if is_answer] == ["Yes"] and not tracker.is_thinking


def test_what_a_grammar_decided_is_left_alone():
    text = ' "<channel|><|end|><|tool_call>" '
    for format, opening in (GEMMA, "<|channel>thought\nHm.<channel|>"), (HARMONY, harmony("#analysis:Hm.$#final:")):
        assert at_every_cut(config_of(format, structured=True, guided=True), opening + text) == [
            THOUGHT,
            ("text", text),
        ]
    tags = ["</parameter></function>"]
    assert at_every_cut(config_of(QWEN_XML, guided=True), xml(codes=json.dumps(tags))) == f(codes=tags)
    assert at_every_cut(config_of(QWEN_XML, "begun", guided=True), xml()) == [("reasoning", xml())]
    assert at_every_cut(config_of(HARMONY, structured=True), harmony(" to=functions.f#analysis:{}")) == f()


@pytest.mark.parametrize("format", FORMATS, ids=named)
def test_a_string_is_passed_on_as_it_comes(format):
    before = format.write([("f", {"s": "so far|"})]).partition("far|")[0]
    parser = Parser(config_of(format))
    assert parser.push(before) == call("f", '{"s": "so ') and parser.push("far") == [("arguments", "far")]


SCRAPS = [*'{}[],:"\\<> \nfsn1', "true", "call:", "thought", "<function=", "</function>", "<parameter=", "</parameter>"]
SCRAPS += ["<parameter=s>", "<parameter=n>", "s:", "analysis", "final", " to=functions.f", "assistant"]
SCRAPS += ["to=", "self", "</atem:parameter>", '<atem:parameter name="s">', "</atem:invoke>", "<atem:function_calls>"]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FORMATS), st.sampled_from(["never", "maybe", "begun"]), st.data())
def test_any_text_parses_alike_wherever_it_is_cut(format, thinking, data):
    whole = format.write([("f", {"codes": ["1"], "n": 1, "s": "a"})])
    scraps = data.draw(st.lists(st.sampled_from([*SCRAPS, *format.markers, *format.reasoning_format.markers])))
    pieces, config = [whole[: data.draw(st.integers(0, len(whole)))], *scraps], config_of(format, thinking)
    assert parse(config, [*"".join(pieces), ""]) == parse(config, ["".join(pieces)]) == parse(config, pieces)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"{}[],: s1\n", "s:", "n:", "'a'", "true"])))
def test_gemmas_arguments_are_json_however_wrong_they_go(scraps):
    events = parse(config_of(GEMMA), [gemma("{" + "".join(scraps))])
    assert isinstance(json.loads(events[1][1]), dict)


HOSTILE = [
    (QWEN_XML, "", " "),
    (QWEN_XML, "<think>", "<tool_call><function="),
    (QWEN_XML, "<tool_call><function=f><parameter=s>", "</parameter>\n"),
    (QWEN_XML, "<tool_call><function=f><parameter=codes>", "["),
    (GEMMA, "<|tool_call>call:f{a:", "["),
    (GEMMA, "<|tool_call>call:f{a:", "1"),
    (GEMMA, "", '<|tool_call>call:f{<|"|>'),
    (HARMONY, "", "<|channel|> x"),
    (GLM47, "<tool_call>f<arg_key>s</arg_key><arg_value>", "</arg_value> "),
    (MUSE, " to=self<|message|>", "to=a"),
]


@pytest.mark.parametrize(("format", "start", "repeated"), HOSTILE, ids=named)
def test_hostile_answers_take_linear_time_and_no_deep_stack(format, start, repeated):
    parser, seconds = Parser(config_of(format)), []
    parser.push(start)
    for _ in range(40):
        began = time.process_time()
        for _ in range(100):
            parser.push(repeated)
        seconds.append(time.process_time() - began)
    parser.push("</parameter></function>", last=True)
    assert min(seconds[-10:]) < 8 * min(seconds[:10]) + 1e-3  # the quickest of each, since noise only adds
