"""Grammars for the tool formats that have a notation of their own: all they allow is read as valid arguments."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher

from hotloop import InputError
from hotloop.chat.grammar import OutputFormat
from hotloop.structured_output.trial import try_out

from support.formats import named
from support.grammars import SHORT, allows, constraint, matcher_of, one, wander
from support.parsing import parse
from support.structured import BOUNDED
from support.tool_calls import atem, harmony, muse
from support.tool_formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GEMMA,
    GLM45,
    GLM47,
    HARMONY,
    KIMI,
    LFM2,
    LLAMA,
    MUSE,
    NEMOTRON,
    PHI,
    PYTHONIC,
    QWEN_XML,
)

SCHEMAS = [
    (BOUNDED, {"count": -3, "name": "1\n<", "share": 0.5, "tags": [{"on": "é"}, {}], "when": "2026-02-28T01:02:03Z"}),
    ({"properties": {"a": SHORT, "b": {"type": "boolean"}, "c d": {"const": [1, {"e": "f"}]}}}, {"b": True}),
    ({"properties": {"a": {"type": "null"}, "b": {"enum": ["1", "12", 3]}, "c": SHORT}, "required": ["b"]}, {"b": "1"}),
    (one({"type": ["string", "integer", "null"], "maxLength": 2}), {"a": 12345}),
    (one({"anyOf": [{"type": "null"}, {"type": "string", "pattern": r"^\d{2}$|^a/[$|]$"}]}), {"a": "a/|"}),
    (one({"type": "string", "minLength": 2, "maxLength": 4, "pattern": "x"}), {"a": "axb"}),
    (one({"type": "array", "prefixItems": [SHORT, {"const": 1}], "items": SHORT, "minItems": 1}), {"a": ["", 1, "b"]}),
    (one({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}), {"a": [True, False]}),
    ({"properties": {"a": {"$ref": "#"}, "b": {"$ref": "#/properties/c"}, "c": SHORT}}, {"a": {"a": {"b": "x"}}}),
    (one({"const": 1}, additionalProperties={"type": "boolean"}), {"a": 1, "other": False}),
    (
        {"allOf": [one({"const": 1}), {"properties": {"b": SHORT}, "additionalProperties": True}], "enum": [{"a": 1}]},
        {"a": 1},
    ),
    ({"anyOf": [one(SHORT), {"properties": {"b": {"const": 2}}, "required": ["b"]}]}, {"b": 2}),
]


SIMILAR = [pytest.param(format, marks=pytest.mark.long) for format in (GLM45, MUSE, LFM2)]  # to those of quick tests


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA, PYTHONIC, GLM47, *SIMILAR], ids=named)
@pytest.mark.parametrize(("schema", "example"), SCHEMAS)
def test_a_grammar_allows_valid_arguments_and_no_others(tokenizers, format, schema, example):
    if format in (PYTHONIC, LFM2):  # A keyword cannot hold a space.
        schema = json.loads(json.dumps(schema).replace('"c d"', '"c-d"'))
    made, chooser = constraint(format, schema), random.Random(0)
    try_out(made.grammar({}))
    if format is not GEMMA:
        example = {name: example[name] for name in [*schema.get("properties", ()), *example] if name in example}
    assert allows(made, tokenizers, format.write([("f", example)]))
    matcher = matcher_of(made, tokenizers)
    for _ in range(6):
        text = wander(matcher.deep_copy(), tokenizers[format], chooser)
        (_, name), (_, arguments) = parse(made.config, [text])
        assert name == "f"
        jsonschema.validate(json.loads(arguments), schema | {"type": "object"})


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA, GLM47, MUSE], ids=named)
def test_free_values_may_hold_anything_but_their_own_end(tokenizers, format):
    schema = {"properties": {"a": {"type": "string"}, "b": {}, "c": {"type": "object"}}}
    made = constraint(format, schema)
    assert allows(made, tokenizers, format.write([("f", {"a": '</b>\n"', "b": [1, "x"], "c": {"d": {"e": None}}})]))
    assert not allows(made, tokenizers, format.write([("f", {"a": '</parameter><|"|></arg_value></atem:parameter>'})]))
    assert not allows(made, tokenizers, format.write([("f", {"z": 1})]))


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA], ids=named)
def test_a_long_bounded_string_may_come_close_to_its_end(tokenizers, format):
    made = constraint(format, one({"type": "string", "maxLength": 5000}))
    assert allows(made, tokenizers, format.write([("f", {"a": '</parameter <|"| é'})]))
    assert not allows(made, tokenizers, format.write([("f", {"a": '</parameter><|"|>'})]))


UNENFORCEABLE = [
    {"type": "string", "format": "hostname"},
    {"type": "string", "pattern": "(^a|b)"},
    {"type": "string", "maxLength": "long"},
    {"not": SHORT},
    {"allOf": [SHORT, {"maxLength": 2}]},
    {"$ref": "other.json"},
    {"type": "text"},
    7,
]


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA], ids=named)
@pytest.mark.parametrize("schema", UNENFORCEABLE, ids=str)
def test_what_cannot_be_enforced_is_passed_over_unless_the_tool_is_strict(tokenizers, format, schema):
    assert allows(constraint(format, one(schema), strict=False), tokenizers, format.write([("f", {"a": "b"})]))


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA], ids=named)
def test_a_strict_tool_is_narrowed_or_refused_by_name(tokenizers, format):
    shorter = constraint(format, one({"allOf": [SHORT, {"maxLength": 2}]}))
    assert [allows(shorter, tokenizers, format.write([("f", {"a": a})])) for a in ("ab", "abc")] == [True, False]
    twice = {"type": "string", "allOf": [{"pattern": "a"}, {"pattern": "b"}]}
    with pytest.raises(InputError, match=f"more than one pattern.* in {format.name} tool calls"):
        constraint(format, one(twice)).grammar({})
    for schema in {"$ref": "other.json"}, {"type": "text"}, {"type": "string", "maxLength": "long"}, 7:
        with pytest.raises(InputError):
            constraint(format, one(schema)).grammar({})


def test_a_schema_that_multiplies_is_refused():
    wide = {"properties": {f"p{n}": {"$ref": "#/$defs/big", "minLength": n} for n in range(99)}}
    with pytest.raises(InputError, match="too large or too deep"):
        constraint(GEMMA, wide | {"$defs": {"big": {"const": "a" * 99_000}}}, strict=False).grammar({})


def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call(tokenizers):
    leads = [(QWEN_XML, "Well.\n\n"), (GEMMA, "Well."), (HARMONY, harmony("#commentary:Well.$^assistant"))]
    leads += [(format, "Well.") for format in (DEEPSEEK_V3, DEEPSEEK_V31, KIMI, GLM45, GLM47, LFM2, NEMOTRON)]
    for format, lead in [*leads, (PHI, "Well."), (PYTHONIC, "Well.\n"), (PYTHONIC, " "), (PYTHONIC, "")]:
        made = constraint(format, one({"const": 1}), must_call=False)
        right, wrong = (lead + format.write([("f", {"a": a})]) for a in (1, 2))
        assert allows(made, tokenizers, right) and not allows(made, tokenizers, wrong)
        assert allows(made, tokenizers, harmony("#final:No") if format is HARMONY else "No")
        if format is QWEN_XML:
            right, wrong = (text.replace("<tool_call>\n", "") for text in (right, wrong))
            assert allows(made, tokenizers, right) and not allows(made, tokenizers, wrong)


def test_a_pythonic_call_that_no_grammar_has_checked_stays_text(tokenizers):
    made = constraint(PYTHONIC, one({"const": 1}), must_call=False)
    for text in "So [f(a=2)]", "[ f(a=2)]", "[f (a=2)]":
        assert allows(made, tokenizers, text) and parse(made.config, [text]) == [("text", text)]
    for format in PYTHONIC, LLAMA:
        text = "<|python_tag|>[f(a=2)]"
        assert parse(constraint(format, one({"const": 1}), must_call=False).config, [text]) == [("text", text)]
    with pytest.raises(InputError, match="the property 'c d' cannot be enforced in pythonic"):
        constraint(PYTHONIC, {"properties": {"c d": SHORT}}).grammar({})


@pytest.mark.parametrize("format", [DEEPSEEK_V3, DEEPSEEK_V31, KIMI, GLM45, GLM47, LFM2, MUSE, NEMOTRON], ids=named)
def test_forced_calls_are_read_back_whether_or_not_markers_are_tokens(tokenizers, format):
    made, calls = constraint(format, one(SHORT), parallel=True), [("f", {"a": "<"}), ("f", {"a": ""})]
    assert allows(made, tokenizers, format.write(calls)) and not allows(made, tokenizers, "No")
    assert not allows(constraint(format, one(SHORT)), tokenizers, format.write(calls))
    walks = [(matcher_of(made, tokenizers), tokenizers[format])]
    if not format.needs_token:
        other = tokenizers[PYTHONIC]  # which has none of this format's markers
        walks.append((LLMatcher(other, made.grammar({}), log_level=0), other))
        assert walks[-1][0].deep_copy().consume_tokens(other.tokenize_str(format.write(calls)))
    for matcher, tokenizer in walks:
        events = parse(made.config, [wander(matcher, tokenizer, random.Random(0))])
        assert set(events[::2]) == {("call", "f")}
        for _, arguments in events[1::2]:
            jsonschema.validate(json.loads(arguments), one(SHORT))


def test_a_model_may_keep_its_own_line_breaks(tokenizers):
    written = QWEN_XML.write([("f", {})])
    for text in f"{written}\n", f"{written}\n\n{written}":  # as Nemotron 3 and LFM3 write them
        assert allows(constraint(QWEN_XML, {}, parallel=True), tokenizers, text)
    for must_call in True, False:
        made = constraint(GLM45, {}, must_call=must_call, thinking="maybe")
        assert allows(made, tokenizers, "\n<think>Hm.</think>\n" + GLM45.write([("f", {})]))


def test_muse_glimmers_recipients(tokenizers):
    made, called = constraint(MUSE, one({"const": 1}), must_call=False, thinking="maybe"), f" to=f#{atem('f', a=1)}"
    for ending in " to=user#No", "#No", called, f" to=user#Well.${called}":
        assert all(allows(made, tokenizers, muse(lead + ending)) for lead in ("", " to=self#Hm.$"))
    for text in (
        "No",
        " to=self#Hm.",
        " to=g#No",
        " to=user#Well.$",
        f" to=f#{atem('f', a=2)}",
        f" to=f#{atem('g', a=1)}",
    ):
        assert not allows(made, tokenizers, muse(text))
    going_on = constraint(MUSE, one({"const": 1}), in_header=False)
    assert allows(going_on, tokenizers, muse(f"${called}"))
    assert parse(going_on.config, [muse(f"${called}")]) == [("call", "f"), ("arguments", '{"a": 1}')]


def test_harmonys_headers(tokenizers):
    made = constraint(HARMONY, {}, must_call=False, shape=OutputFormat("choice", ["no"], ""), thinking="maybe")
    for ending in "#final:no", "#final %json:no", "#commentary to=functions.f %json:{}", " to=functions.f#analysis:{}":
        assert all(allows(made, tokenizers, harmony(lead + ending)) for lead in ("", "#analysis:Hm.$^assistant"))
    for text in "no", "#final:yes", "#commentary:Hi$^assistant#final:no", "#analysis:Hm.", " to=python#analysis:{}":
        assert not allows(made, tokenizers, harmony(text))
    going_on = constraint(HARMONY, {}, must_call=False, shape=made.output_format, in_header=False)
    called = harmony("$^assistant to=functions.f#commentary:{}")
    assert allows(going_on, tokenizers, "no") and allows(going_on, tokenizers, called)
    assert parse(going_on.config, [called]) == [("call", "f"), ("arguments", "{}")]
