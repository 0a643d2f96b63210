"""A schema that no grammar can hold is narrowed to valid values, and keeps the ones that a user would expect."""

import json
import random

import jsonschema
import pytest

from hotloop import InputError
from hotloop.structured_output.formats import FORMATS
from hotloop.structured_output.trial import try_out

from support.formats import named, special_tokens, write_model
from support.grammars import SHORT, constraint, one
from support.suites import quick
from support.tool_formats import HARMONY, QWEN_XML
from support.walks import Walker, grammar_of, walker_fixture  # noqa: F401

INTEGER, NUMBER, STRING = ({"type": name} for name in ("integer", "number", "string"))
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))
ABC = {"type": "object", "properties": dict.fromkeys("abc", INTEGER)}
TREE = {"type": "object", "properties": {"a": {"$ref": "#"}}}


def is_valid(value, schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(value)


def array(items, **more):
    return {"type": "array", "items": items, **more}


def set_of(items, **more):
    return array(items, uniqueItems=True, **more)


def map_of(values, **more):
    return {"type": "object", "additionalProperties": values, **more}


def needs(*names):
    return {"required": list(names)}


# Each case has a schema, valid values that must be kept, and invalid ones.
CASES = {
    "set of strings": (set_of(STRING), [["b", "a", "ab", ""]], [["a", "b", "a"], ["", ""]]),
    "set of constants": (set_of({"enum": ["a", "ab", 1, True]}), [[True, "ab", 1, "a"]], [["ab", "ab"], [1, 1]]),
    "set of all it can hold": (
        set_of(INTEGER | {"minimum": 9, "maximum": 11}, minItems=3),
        [[11, 9, 10]],
        [[9, 10, 9]],
    ),
    "set of numbers": (set_of(NUMBER | {"minimum": 0, "maximum": 1}), [[1, 0.5, 0.55, 0]], [[1, 1.0], [0.0, 0]]),
    "set of objects": (set_of(one({"type": "boolean"})), [[{"a": True}, {"a": False}]], [[{"a": True}] * 2]),
    "set of sets": (set_of(set_of({"enum": [0, 1]})), [[[0, 1], [1, 0], []]], [[[0], [0]], [[1, 1]]]),
    "set of maps": (set_of(map_of(INTEGER)), [[{"a": 1}, {"b": 1}]], [[{"a": 1, "b": 2}, {"b": 2, "a": 1}]]),
    "set beside a list": (
        {"properties": {"a": set_of(SHORT), "b": array(SHORT)}},
        [{"a": ["x"], "b": ["x", "x"]}],
        [{"a": ["x", "x"]}],
    ),
    "tenths": (NUMBER | {"multipleOf": 0.1, "minimum": 0, "maximum": 1}, [0.2, 0.9, 1], [0.3, 0.25]),
    "prices": (array(NUMBER | {"multipleOf": 0.01}), [[12.34, -5, 0.99]], [[0.07], [0.001]]),
    "two steps": (INTEGER | {"multipleOf": 2, "allOf": [{"multipleOf": 3}]}, [-6, 12], [4, 9]),
    "counted keys": (map_of(INTEGER, minProperties=2, maxProperties=3), [{"a": 1, "b": 1}], [{"a": 1}]),
    "counted properties": (ABC | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": 1}], [{"b": 1}]),
    "some property": (
        {"properties": dict.fromkeys("abcdef", INTEGER), "minProperties": 1},
        [{"f": 1}, {"a": 1, "c": 1}],
        [{}],
    ),
    "either key": (ABC | {"oneOf": [needs("a"), needs("b")]}, [{"a": 1, "c": 1}, {"b": 1}], [{"a": 1, "b": 1}, {}]),
    "overlapping ranges": ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]}, [2, 6], [3, 5]),
    "integer or number": ({"oneOf": [INTEGER, NUMBER]}, [0.5], [1]),
    "two patterns": (STRING | {"oneOf": [{"pattern": "^a"}, {"pattern": "^[ab]"}]}, ["bc"], ["ab", "c"]),
    "dependencies": (ABC | DRAFT_7 | {"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}, {"c": 1}], [{"a": 1}]),
    "dependent schema": (
        ABC | {"dependentSchemas": {"a": {"properties": {"b": {"const": 2}}}}},
        [{"a": 1, "b": 2}, {"b": 1}],
        [{"a": 1, "b": 1}],
    ),
    "condition": (
        ABC | {"if": one({"const": 1}), "then": needs("b"), "else": needs("c")},
        [{"a": 1, "b": 1}, {"a": 2, "c": 1}, {"c": 1}],
        [{"a": 1, "c": 1}, {"a": 2, "b": 1}],
    ),
    "not these strings": (STRING | {"not": {"enum": ["ab", ""]}}, ["a", "abc", "b"], ["ab", ""]),
    "not these numbers": (INTEGER | {"not": {"enum": [0, 2]}}, [-1, 1, 3], [0, 2]),
    "not a type": ({"not": {"type": ["string", "object"]}}, [None, 1, []], ["", {}]),
    "not both": (ABC | {"not": needs("a", "b")}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    "contains": (array(INTEGER, contains={"minimum": 5}), [[7, 1, 9]], [[], [1]]),
    "contains once": (array(INTEGER, contains={"const": 5}, maxContains=1), [[5, 1]], [[5, 5]]),
    "contains nothing": (array(INTEGER, **{"not": {"contains": {"const": 5}}}), [[], [4, 6]], [[4, 5]]),
    "listed keys": (map_of(INTEGER, propertyNames={"enum": ["a", "b"]}), [{"a": 1, "b": 2}], [{"c": 1}]),
    "short keys": (map_of(INTEGER, propertyNames={"pattern": "^a+$", "maxLength": 2}), [{"aa": 1}], [{"aaa": 1}]),
    "overlapping keys": (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}},
        [{"ab": 5}],
        [{"ab": 1}, {"a": ""}],
    ),
    "keys beside patterns": (map_of(SHORT, patternProperties={"^a$": INTEGER}), [{"a": 1, "b": ""}], [{"a\n": ""}]),
    "a property that fits a pattern": (TREE | {"patternProperties": {".": TREE}}, [{"a": {"b": {}}}], [{"b": 1}]),
    "unevaluated": (
        {"anyOf": [one(INTEGER)], "unevaluatedProperties": {"const": 0}, "required": ["b"]},
        [{"a": 1, "b": 0}],
        [{"a": 1, "b": 1}],
    ),
    "old tuple": (array([INTEGER, SHORT], additionalItems=False) | DRAFT_4, [[1, "a"]], [[1, "a", 1], ["a"]]),
    "lookaheads": (STRING | {"pattern": r"^(?=.*\d)(?!x)\w{2,4}$"}, ["a1", "1x"], ["ab", "x1"]),
    "anchors in branches": (STRING | {"pattern": "(^a|b)c|^$"}, ["acx", "xbc", ""], ["xac"]),
    "word boundaries": (STRING | {"pattern": r"\b.?a\b$"}, ["a", "ba"], ["a ", "bba"]),
    "unknown format": (STRING | {"format": "odd"}, ["any"], [1]),
    "recursion beside keywords": (
        {"properties": {"a": {"$ref": "#", "required": ["b"]}, "b": INTEGER}},
        [{"a": {"a": {"b": 1}, "b": 1}}],
        [{"a": {}}],
    ),
    "nested id": (
        {"$defs": {"a": SHORT}, "items": {"$id": "inner", "$defs": {"a": INTEGER}, "$ref": "#/$defs/a"}},
        [[1]],
        [["a"]],
    ),
    "an impossible property": ({"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}}}, [{}], [{"a": 1}]),
}


@pytest.mark.parametrize("name", CASES)
def test_valid_values_are_kept_and_invalid_ones_are_not(walker, name):
    schema, valid, invalid = CASES[name]
    grammar = grammar_of(schema)
    for value in [*valid, *invalid]:
        expected = any(value is own for own in valid)
        assert is_valid(value, schema) == expected == walker.accepts(grammar, json.dumps(value)), value


@pytest.mark.parametrize("name", quick(list(CASES), "set of all it can hold", "set of sets", "tenths"))
def test_walks_finish_with_valid_values(walker, name):
    schema = CASES[name][0]
    texts = list(walker.walks(grammar_of(schema), 25))
    assert texts and [text for text in texts if not is_valid(json.loads(text), schema)] == []


def test_a_repeated_key_is_not_counted(walker):
    grammar = grammar_of(map_of(INTEGER, minProperties=2))
    assert [walker.accepts(grammar, f'{{"a": 1, "{key}": 1}}') for key in "ab"] == [False, True]


def test_a_set_is_guarded_only_where_its_own_value_is_written(walker):
    rule = grammar_of(set_of(INTEGER)).removeprefix("start: ")
    other = grammar_of(array(INTEGER)).removeprefix("start: ")
    grammar = f'start: thought ("set" {rule} | "list" {other})+\nthought[lazy]: /(?s:.)*;/'
    assert walker.accepts(grammar, '[1, 1] "[;set[1, 2]list[1, 1]set[2, 1]')
    assert not walker.accepts(grammar, ";list[1, 1]set[1, 1]") and not walker.accepts(grammar, ";set\x010\x01")


def test_drafts_get_the_same_masks_and_leave_no_trace(walker):
    grammar, tokenize = grammar_of(set_of({"enum": ["a", "b", "c"]})), walker.backend.tokenizer.tokenize_str
    tokens, wrong = tokenize('["a", "b", "c"]'), tokenize('["c", "a", "b"]')
    plain, drafting = (walker.backend.matcher(grammar, None) for _ in range(2))
    expected = [walker.masks(plain, tokens[:n])[0] for n in range(len(tokens) + 1)]
    for n in range(len(tokens)):
        drafts = (wrong if n % 2 else tokens)[n:]
        drafting._slow = False
        first, *later = walker.masks(drafting, tokens[:n], drafts)
        assert first == expected[n]  # A matcher that finds itself slow gives its drafts no masks.
        assert n % 2 or later in (expected[n + 1 :], [[]] * len(drafts))


def test_a_set_with_no_way_on_fails_and_does_not_finish(walker):
    schema = set_of(STRING | {"pattern": "^a$"}, minItems=2)
    with pytest.raises(AssertionError, match="no value is left"):
        list(walker.walks(grammar_of(schema), 1))


@pytest.mark.parametrize("format", [HARMONY, QWEN_XML], ids=named)
def test_a_strict_tool_has_a_guard_too(tmp_path, format):
    own, schema = Walker(write_model(tmp_path, format)), {"properties": {"a": set_of(SHORT), "b": array(SHORT)}}
    grammar = constraint(format, schema).grammar(special_tokens(format))
    for key in "ab":
        assert own.accepts(grammar, format.write([("f", {key: ["x", "y"]})]))
        assert own.accepts(grammar, format.write([("f", {key: ["x", "x"]})])) == (key == "b")


@pytest.mark.long
@pytest.mark.parametrize("name", list(FORMATS))
def test_formats(walker, name):
    schema = STRING | {"format": name}
    texts = list(walker.walks(grammar_of(schema), 40))
    assert texts and [text for text in texts if not is_valid(json.loads(text), schema)] == []


def random_schema(chooser, depth=0):
    def inner():
        return random_schema(chooser, depth + 1)

    def some(*options):
        return chooser.choice(options)

    if depth > 2 or (depth and chooser.random() < 0.3):
        limits = {"minimum": 1}, {"exclusiveMaximum": 1}, {"multipleOf": some(2, 0.1)}, {"maxLength": 1}, needs("a")
        patterns = ({"pattern": pattern} for pattern in ("^a", "b$", "^[ab]*$"))
        values = {"enum": ["a", 1, None]}, {"const": some(0, [], {"a": 1}, True)}
        return some(INTEGER, NUMBER, SHORT, {"type": "boolean"}, {}, *limits, *patterns, *values)
    keywords = {
        "type": lambda: some("object", "array", ["object", "integer"], "string"),
        "properties": lambda: {name: inner() for name in chooser.sample("abc", 2)},
        "patternProperties": lambda: {some("^a", "b", "^[bc]$"): inner()},
        "required": lambda: chooser.sample("abc", some(1, 2)),
        "dependentRequired": lambda: {"a": ["b"]},
        "dependencies": lambda: {"b": some(["a"], inner())},
        "propertyNames": lambda: some({"maxLength": 1}, {"enum": ["a", "b"]}, {"pattern": "^[ac]"}),
        "uniqueItems": lambda: True,
        "prefixItems": lambda: [inner()],
        **dict.fromkeys(["oneOf", "anyOf", "allOf"], lambda: [inner(), inner()]),
        **dict.fromkeys(["not", "items", "contains", "if"], inner),
        **dict.fromkeys(
            ["additionalProperties", "unevaluatedProperties", "unevaluatedItems"], lambda: some(False, inner())
        ),
        **dict.fromkeys(["minProperties", "maxProperties", "minItems", "maxItems", "maxContains"], lambda: some(1, 2)),
    }
    names = chooser.sample([*keywords, "oneOf", "oneOf", "not", "properties", "if"], some(1, 2, 3, 4))
    schema = {name: keywords[name]() for name in names}
    return schema | ({"then": inner(), "else": inner()} if "if" in schema else {})


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_random_schemas(walker, seed):
    chooser, finished = random.Random(seed), 0
    for _ in range(30):
        schema = random_schema(chooser) | chooser.choice([{}, {}, DRAFT_7])
        try:
            try_out(grammar := grammar_of(schema))
        except InputError:
            continue
        for text in walker.walks(grammar, 6, limit=60):
            finished += 1
            assert is_valid(json.loads(text), schema), (schema, text)
    assert finished > 60
