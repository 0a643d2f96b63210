"""Whatever a strict schema's grammar allows is valid by the jsonschema library, or else the schema is refused."""

import json
import random
import threading
from contextlib import nullcontext

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from hotloop import InputError
from hotloop.structured_output.lark import json_of
from hotloop.structured_output.strict import enforceable
from hotloop.structured_output.trial import try_out

from support.formats import named
from support.grammars import SHORT, allows, constraint, matcher_of, one, wander
from support.parsing import at_every_cut, parse
from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user
from support.tool_formats import GEMMA, HARMONY, QWEN_XML

BYTES = LLTokenizer("byte")
INTEGER, NUMBER, STRING = ({"type": name} for name in ("integer", "number", "string"))
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def is_valid(value, schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(value)


def writes(schema, text):
    matcher = LLMatcher(BYTES, "start: " + json_of(enforceable(schema, "format"), lenient=False), log_level=0)
    assert not matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


NESTED = {"oneOf": [record(a=INTEGER), record(a=INTEGER, b=INTEGER)]}
PETS = {
    "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
    "$defs": {"cat": record(kind={"const": "cat"}), "dog": record(kind={"enum": ["dog"]}, age=INTEGER), "x": NESTED},
}
RESOURCE = {"$id": "http://x/y", "$defs": {"a": {"const": 1}}, "$ref": "#/$defs/a"}
TWINS = {"oneOf": [record(a=INTEGER), record(a=INTEGER)]}
REFUSED = [
    (TWINS, "oneOf"),
    (record(b={"$ref": "#/parts/a"}) | {"parts": {"a": TWINS}}, "for '/b', since the branches of its oneOf"),
    ({"$ref": "#a", "$defs": {"a": TWINS | {"$anchor": "a"}}}, "oneOf"),
    ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
    ({"oneOf": [{"$ref": "#"}, INTEGER]}, "too deep"),
    ({"oneOf": [{"const": "a"}, {"const": "b"}], **DRAFT_4}, "oneOf"),
    ({"$defs": {"a": {"const": "s"}}, "oneOf": [RESOURCE, {"const": 1}]}, "oneOf"),
    (record(a={"$ref": "#"}), "hold itself without end"),
    ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 3}, "unsatisfiable"),
    (STRING | {"pattern": r"(a)\1"}, "back-references"),
    ({"const": [2**53 + 1]}, "too many digits"),
    ({"enum": [-3.9898602652499893]}, "too many digits"),
    ({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2}, "draft 3"),
    ({"$ref": "other.json"}, r"put what it refers to in \$defs"),
    ({"type": "text"}, "type of 'text' is not valid"),
    ({"maxLength": "long"}, "maxLength of 'long' is not valid"),
    ({"properties": {"a": 7}}, "holds 7, which is no schema"),
]


@pytest.mark.parametrize(("schema", "cause"), REFUSED)
def test_a_schema_that_is_malformed_or_leaves_no_value_is_refused(schema, cause):
    with pytest.raises(InputError, match=cause):
        enforceable(schema, "format")


NARROWED = [
    (NESTED, '{"a": 1}', '{"a": 1, "b": 1}'),
    ({"properties": {"a": INTEGER}, "additionalProperties": True}, '{"b": ""}', r'{"\u0061": ""}'),
    ({"oneOf": [record(a=INTEGER), record(b=INTEGER)]}, '{"b": 1}', '{"a": 1, "b": 1}'),
    (PETS, '{"kind": "dog", "age": 3}', '{"kind": "dog"}'),
    ({"oneOf": [record(a={}, k={"const": n}) for n in range(300)]}, '{"a": 1, "k": 299}', '{"a": 1, "k": 300}'),
    ({"oneOf": [{"const": n, "title": "a"} for n in range(999)]}, "998", "999"),
    ({"oneOf": [NUMBER | {"maximum": 0}, NUMBER | {"exclusiveMinimum": 0}], "anyOf": [INTEGER]}, "0", "0.5"),
    (
        {"properties": {"a": {"oneOf": [SHORT, INTEGER]}, "b": {"$ref": "#/properties/a/oneOf/1"}}},
        '{"b": 1}',
        '{"b": ""}',
    ),
    (NUMBER | {"exclusiveMaximum": 1}, "0.99999", "0." + "9" * 20),
    (NUMBER | {"exclusiveMinimum": 2.5, "minimum": 1}, "2.50001", "2.5" + "0" * 20 + "1"),
    (NUMBER | {"minimum": 1, "exclusiveMinimum": True} | DRAFT_4, "1.1", "1." + "0" * 20 + "1"),
    (NUMBER | {"exclusiveMaximum": 1e9}, "999999999.5", "999999999." + "9" * 9),
    (NUMBER | {"minimum": -0.9999999999999999}, "-0.95", "-1"),
    (INTEGER | {"maximum": 2**53 + 3}, "5", str(2**53 + 4)),
    (NUMBER | {"multipleOf": 0.25}, "0.75", "0.8"),
    ({"prefixItems": [INTEGER], "additionalItems": False}, "[1]", '["a"]'),
    (STRING | {"pattern": r"^\W$"}, '"-"', '"é"'),
    (STRING | {"pattern": r"^[^\d]\D[a\W]$"}, '"ab-"', '"٣b-"'),
    (STRING | {"pattern": r"^\S$"}, '"é"', r'"\u001c"'),
    ({"patternProperties": {r"^\w$": INTEGER}}, '{"a": 1}', '{"é": ""}'),
    (STRING | {"format": "date"}, '"2024-02-29"', '"2100-02-29"'),
    (STRING | {"format": "date"}, '"0001-12-31"', '"0000-01-01"'),
    (STRING | {"format": "date", "pattern": "^2023-02-2"}, '"2023-02-28"', '"2023-02-29"'),
    (STRING | {"format": "date", "pattern": "^2023-02-2"}, '"2023-02-28"', '"2023-02-18"'),
    (
        {"items": {"$id": "#i", "$ref": "#/$defs/a"}, "$defs": {"a": INTEGER}} | DRAFT_7,
        "[1]",
        '[""]',
    ),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), NARROWED)
def test_the_grammar_agrees_with_the_validator(schema, valid, invalid):
    for text in valid, invalid:
        assert writes(schema, text) == is_valid(json.loads(text), schema) == (text == valid)


TAGGED = [record(kind={"const": "a"}, value=SHORT), record(kind={"const": "b"}, value=INTEGER)]
CALLS = [
    ({"oneOf": TAGGED}, {"kind": "b", "value": 5}, {"kind": "a", "value": 5}),
    (one({"type": ["string", "integer"], "minimum": 10, "maxLength": 2}), {"a": "x5"}, {"a": 5}),
    (one({"anyOf": [SHORT, {"type": "array", "minItems": 1, "items": {"const": 1}}]}), {"a": [1]}, {"a": []}),
    (one({"enum": ["a", "long", "b"], "maxLength": 1, "pattern": "a|l"}), {"a": "a"}, {"a": "long"}),
    (one({"enum": [1, 20, "a"], "minimum": 10}), {"a": 20}, {"a": 1}),
    (one({"const": "a", "enum": ["a", "b"]}), {"a": "a"}, {"a": "b"}),
    ({"allOf": [one(SHORT, additionalProperties=False), {"properties": {"b": SHORT}}]}, {"a": ""}, {"a": "", "b": ""}),
    (one(NUMBER | {"exclusiveMaximum": 1, "minimum": 0}), {"a": 0.5}, {"a": 1}),
    (one(STRING | {"format": "date", "pattern": "^2023-02-2"}), {"a": "2023-02-28"}, {"a": "2023-02-29"}),
    (one({"format": "date", "enum": ["2023-02-28", "2023-02-29"]}), {"a": "2023-02-28"}, {"a": "2023-02-29"}),
]


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA], ids=named)
@pytest.mark.parametrize(("schema", "valid", "invalid"), CALLS)
def test_calls_that_are_not_spelled_as_json(tokenizers, format, schema, valid, invalid):
    made, chooser = constraint(format, schema), random.Random(0)
    for arguments in valid, invalid:
        assert allows(made, tokenizers, format.write([("f", arguments)])) == is_valid(arguments, schema)
    matcher = matcher_of(made, tokenizers)
    for _ in range(6):
        _, (_, arguments) = parse(made.config, [wander(matcher.deep_copy(), tokenizers[format], chooser)])
        assert is_valid(json.loads(arguments), schema)


EITHER = {"properties": {"a": INTEGER, "b": INTEGER}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
NOT_STRICT = [
    (NESTED, {"a": 1}, {"a": 1, "b": 2}),
    (EITHER, {"b": 2}, {"a": 1, "b": 2}),
    (EITHER | {"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]}, {"a": 1}, {"a": 1, "b": 2}),
    (one(STRING | {"format": "date"}), {"a": "2024-02-29"}, {"a": "2023-02-29"}),
    (one(STRING | {"pattern": r"^\W$"}), {"a": "-"}, {"a": "é"}),
    (one({"prefixItems": [INTEGER], "additionalItems": False, "type": "array"}), {"a": [1]}, {"a": ["a"]}),
]


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA, HARMONY], ids=named)
@pytest.mark.parametrize(("schema", "valid", "invalid"), NOT_STRICT)
def test_a_tool_that_is_not_strict_is_enforced_where_it_can_be(tokenizers, format, schema, valid, invalid):
    made = constraint(format, schema, strict=False)
    for arguments in valid, invalid:
        assert allows(made, tokenizers, format.write([("f", arguments)])) == is_valid(arguments, schema)


SET = {"type": "array", "uniqueItems": True}
SETS = [
    (SET | {"items": STRING}, ["b", "é", "b", "c", "é"], ["b", "é", "c"]),
    (SET, [1, True, 1.0, [1], [True], {"x": 1, "y": 2}, {"y": 2, "x": 1}], [1, True, [1], [True], {"x": 1, "y": 2}]),
    ({"type": "array", "items": record(b={"anyOf": [SET, {"type": "null"}]})}, [{"b": [1, 1]}] * 2, [{"b": [1]}] * 2),
    ({"anyOf": [SET | {"items": STRING}, {"type": "array", "items": INTEGER}]}, [1, 1], [1, 1]),
]


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA, HARMONY], ids=named)
@pytest.mark.parametrize(("schema", "written", "kept"), SETS)
def test_a_forced_call_repeats_no_item_of_a_set(format, schema, written, kept):
    calls = [("f", {"a": written})] * (1 if format is HARMONY else 2)
    events = at_every_cut(constraint(format, one(schema), strict=False, parallel=True).config, format.write(calls))
    assert [json.loads(text) for kind, text in events if kind == "arguments"] == [{"a": kept}] * len(calls)
    assert is_valid(kept, schema)


ODD = [
    {"type": "array", "items": STRING, "uniqueItems": True},
    {"type": "object", "propertyNames": STRING, "additionalProperties": STRING, "minProperties": 2},
    {"oneOf": [INTEGER, NUMBER, {"not": STRING}]},
    {"oneOf": [{"required": ["a"]}, {"required": ["b"]}, True]},
    NUMBER | {"exclusiveMinimum": 1, "maximum": 2**53 - 1},
    NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 600000},
    NUMBER | {"multipleOf": 0.1},
    INTEGER | {"exclusiveMinimum": 0, "maximum": 2**53 - 1},
    STRING | {"format": "uri", "pattern": r"^(?!x)\S+$"},
    RESOURCE,
]


@pytest.mark.parametrize("format", [QWEN_XML, GEMMA, HARMONY], ids=named)
def test_a_tool_that_is_not_strict_is_not_refused_for_odd_keywords(format):
    for schema in ODD:
        try_out(constraint(format, one(schema), strict=False).grammar({}))


def test_grammars_leave_the_stack_size_of_other_threads_alone(tokenizers):
    try_out('start: "a"')
    assert threading.stack_size() == 0


@pytest.mark.parametrize("text", ["1", "one"])
def test_qwens_xml_cannot_tell_a_listed_string_from_the_number_of_another_branch(text):
    schema = {"anyOf": [record(kind={"const": "a"}, value={"const": text}), TAGGED[1]]}
    with pytest.raises(InputError, match="reads as another") if text == "1" else nullcontext():
        constraint(QWEN_XML, schema).grammar({})


def test_every_route_refuses_in_formats_and_in_strict_tools(tiny_server):
    format, chat = {"type": "json_schema", "schema": TWINS}, {"messages": user("Go"), "max_tokens": 1}
    function = {"name": "f", "parameters": TWINS, "strict": True}
    for path, body, asked in [
        (CHAT, chat, {"response_format": format}),
        (COMPLETIONS, {"prompt": "Go"}, {"guided_json": json.dumps(TWINS)}),
        (RESPONSES, {"input": "Go"}, {"text": {"format": format}}),
        (MESSAGES, chat, {"output_config": {"format": format}}),
        (CHAT, chat, {"tools": [{"function": function}]}),
        (RESPONSES, {"input": "Go"}, {"tools": [{"type": "function", **function}]}),
        (MESSAGES, chat, {"tools": [{"name": "f", "input_schema": TWINS, "strict": True}]}),
    ]:
        reply = tiny_server.send(path, body | asked)
        assert (reply.status, reply.json["error"]["param"]) == (400, *asked) and "oneOf" in reply.data.decode()
    listed = {"function": function | {"parameters": {"type": "array"}}}
    assert "must have the type object" in tiny_server.send(CHAT, chat | {"tools": [listed]}).json["error"]["message"]
    tiny_server.ask(CHAT, **chat, tools=[{"function": function | {"strict": False}}], tool_choice="required")
    for choice in tiny_server.ask(CHAT, messages=user("Go"), guided_json=PETS, n=8, temperature=9)["choices"]:
        assert is_valid(json.loads(choice["message"]["content"]), PETS)
