"""A GBNF or Lark grammar allows just the texts that it describes, and a bad one gets a clear error."""

import itertools
import os
import random
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer

from hotloop import InputError
from hotloop.structured_output.gbnf import parse
from hotloop.structured_output.grammars import grammar_rule
from hotloop.structured_output.trial import try_out

from support.suites import quick

BYTES = LLTokenizer("byte")


def reader(grammar):
    matcher = LLMatcher(BYTES, "start: " + grammar_rule(grammar, "grammar"), log_level=0)
    assert not matcher.get_error()

    def accepts(text):
        own = matcher.deep_copy()
        return own.try_consume_tokens(list(text.encode())) == len(text.encode()) and own.is_accepting()

    return accepts


GRAMMARS = [
    ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
    ('root ::= "(" root ")" | word "s"\nword ::= [a-z]+', "((ss))", "(s)"),
    (r'root ::= "\u00e9\U0001F9A9\x41\[\]" [\u0041-\u0043\-\]] .', "é🦩A[]-\n", "é🦩A[]D\n"),
    ("root ::= [a&&b~^-]+ [^/]", "a&~^-é", "a/"),
    ('root ::= start fooBar foo-bar 1\nstart ::= "a"\nfooBar ::= "b"\nfoo-bar ::= "c"\n1 ::= "d"', "abcd", "abbd"),
    ('# a: comment\r\n  root ::= "a"{2} # start: more\r\n    | "b"{1,}? "c"{0}', "bbb", "a"),
    ('root ::= root "+" [0-9] | [0-9]', "1+2+3", "1+"),
    ('root ::= "one\nstart: two"', "one\nstart: two", "one"),
    ('?start: item ("," item)*\n?item: NUMBER | "::="\n%import common.NUMBER\n%ignore " "', "1.5 , ::=", "1,"),
    ('\n  // a ::= comment\n  start: "n" tag? LF\n  tag: /#[a-z]+/ -> name\n  %import common.LF', "n#a\n", "n#\n"),
    ('%llguidance {}\nstart: "x=" %json {"type": "integer"}', "x=12", "x=a"),
]


@pytest.mark.parametrize(("grammar", "fitting", "other"), GRAMMARS)
def test_a_grammar_allows_its_own_texts(grammar, fitting, other):
    accepts = reader(grammar)
    assert accepts(fitting) and not accepts(other)


BAD = [
    ("root ::= item", "no rule 'item'"),
    ('item ::= "a"', "no rule 'root'"),
    ('root ::= "a"\nb ::= ("b"', r"line 2 .* a closing \)"),
    ('root ::= "a', 'a closing "'),
    ("root ::= [a", "a closing ]"),
    (r'root ::= "\q"', "an escape such as"),
    ('root ::= "a"{3,2}', "the smaller count first"),
    ("root ::= 'a'", "text in double quotes"),
    ("root ::= <think>", "cannot name tokens"),
    ("root ::= " + "(" * 5000, "nested too deeply"),
    ("any words", "root ::= for GBNF, or start: for Lark"),
    ("start: item", 'unknown name: "item"'),
    ("start: /(/", "unclosed group"),
]


@pytest.mark.parametrize(("grammar", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_grammar_is_refused_in_one_line(grammar, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        try_out("start: " + grammar_rule(grammar, "grammar"))
    assert "\n" not in str(refusal.value)


def random_rule(chooser, depth=0):
    """Returns a part of a grammar, and a function from the texts of each rule to its own texts of up to 5 letters."""

    def joined(left, right):
        return {a + b for a in left for b in right if len(a + b) <= 5}

    def repeated(texts):
        found = {""}
        for _ in range(5):
            found |= joined(found, texts)
        return found

    if depth > 2 or (depth and chooser.random() < 0.3):
        leaves = [('"a"', {"a"}), ('"ab"', {"ab"}), ('"b"', {"b"}), ("[ab]", {"a", "b"}), ('""', {""})]
        source, texts = chooser.choice([*leaves, ("root", None), ("other", None)])
        return source, lambda rules: texts or rules[source]
    (one, left), (two, right) = random_rule(chooser, depth + 1), random_rule(chooser, depth + 1)
    return chooser.choice(
        [
            (f"({one} {two})", lambda rules: joined(left(rules), right(rules))),
            (f"({one} | {two})", lambda rules: left(rules) | right(rules)),
            (f"({one}* {two})", lambda rules: joined(repeated(left(rules)), right(rules))),
            (f"({one} {two}?)", lambda rules: joined(left(rules), right(rules) | {""})),
        ]
    )


@pytest.mark.parametrize("seed", quick(list(range(20)), 0))
def test_random_grammars_allow_exactly_their_language(seed):
    chooser = random.Random(seed)
    texts = ["".join(letters) for size in range(6) for letters in itertools.product("ab", repeat=size)]
    for _ in range(30):
        rules = {name: random_rule(chooser) for name in ("root", "other")}
        languages, before = {name: set() for name in rules}, None
        while languages != before:
            before, languages = languages, {name: rule(languages) for name, (_, rule) in rules.items()}
        grammar = "\n".join(f"{name} ::= {source}" for name, (source, _) in rules.items())
        assert set(filter(reader(grammar), texts)) == languages["root"], grammar


def derived(expression, chooser, depth=0):
    if expression.kind == "class":
        low, high = chooser.choice(expression.ranges)
        return chr(chooser.randint(low, min(high, low + 300)))
    parts = expression.parts
    if expression.kind == "choice":
        parts = [chooser.choice(parts) if depth < 25 else min(parts, key=height)]
    elif expression.kind == "repeat":
        parts = parts * int(min(expression.least + chooser.randrange(3) * (depth < 25), expression.most))
    return "".join(derived(part, chooser, depth + 1) for part in parts)


def height(expression, limit=8):
    if not (limit and expression.parts and expression.least):
        return 0 if limit else 99
    return 1 + (min if expression.kind == "choice" else max)(height(part, limit - 1) for part in expression.parts)


@pytest.mark.long
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs llama.cpp's source tree in LLAMA_CPP")
def test_the_grammars_of_llama_cpp_allow_what_they_derive():
    paths = sorted(Path(os.environ["LLAMA_CPP"], "grammars").glob("*.gbnf"))
    assert paths
    for path in paths:
        accepts, root, chooser = reader(path.read_text()), parse(path.read_text()), random.Random(0)
        for text in (derived(root, chooser) for _ in range(200)):
            assert accepts(text) and not accepts("\0" + text), (path.name, text)
