"""Works out which keys an object may have besides those that it names, and what their values must fit."""

import math
from itertools import combinations

from hotloop.structured_output.patterns import (
    CHARACTER,
    GAP,
    MAX_EXCLUDED_CHARS,
    fullmatch,
    is_empty,
    other_than,
    repeat,
)
from hotloop.structured_output.shapes import Node, Shape, Shapes, joined
from hotloop.structured_output.terms import NOTHING, Term
from hotloop.structured_output.validation import Validator

_STRING = Term({"type": {"string"}})


def other_keys(shape: Shape, shapes: Shapes, validator: Validator) -> tuple[list[str], dict[str, Node], Node]:
    """Returns more names, the node for each of some patterns that no key matches two of, and the node for the rest."""
    if shape.is_closed:
        return [], {}, (NOTHING,)
    rule = joined((), *(term.get("propertyNames") for term in shape.keyed if "propertyNames" in term.keywords))
    keys = [key for key in shapes.of(joined(rule, _STRING)) if key.type == "string"]
    names = [name for key in keys for name in key.values or ()]
    keys = [key for key in keys if key.values is None]
    stated = [(text, inner) for term in shape.keyed for text, inner in term.get("patternProperties", {}).items()]

    def are_apart(*regexes: str) -> bool:
        validator.spend(100)
        return is_empty(regexes)

    def value(regex: str, own: str | None) -> Node:
        """Returns what applies to keys that match a regex, which stands for the pattern `own`."""
        terms = [inner for text, inner in stated if text == own or not are_apart(regex, validator.pattern(text).wide)]
        return joined(
            _for_others([term for term in shape.keyed if own not in term.get("patternProperties", ())]), *terms
        )

    is_free = keys == [Shape("string")]
    if is_free and not stated:
        return names, {}, _for_others(list(shape.keyed))
    found: dict[str, Node] = {}
    texts: list[str | None] = list(dict.fromkeys(text for text, _ in stated))
    for text in texts or [None]:
        for key in keys:
            regex = _key_regex(key, text, rule, validator)
            if regex is not None and all(are_apart(regex, other) for other in found):
                found[regex] = value(regex, text)
    others: Node = (NOTHING,)
    if is_free and any("additionalProperties" in term.keywords for term in shape.keyed):
        others = _for_others(list(shape.keyed))
    if NOTHING not in others:
        # llguidance gives `others` to every key that matches no pattern here, so the patterns must be exact.
        exact = {validator.pattern(text).exact(): text for text, _ in stated}
        regexes = [regex for regex in exact if regex is not None]
        if len(regexes) == len(texts) and all(are_apart(*pair) for pair in combinations(regexes, 2)):
            found = {regex: value(regex, exact[regex]) for regex in regexes}
        else:
            others = joined(others, *(inner for _, inner in stated))

    def is_used_up(regex: str) -> bool:
        """llguidance would allow a comma for a pattern that only the named keys match, and then be stuck."""
        taken = [name for name in [*shape.names, *names] if fullmatch(regex, name)]
        return bool(taken) and max(map(len, taken)) <= MAX_EXCLUDED_CHARS and are_apart(regex, other_than(taken))

    return names, {f"^(?:{regex})$": (NOTHING,) if is_used_up(regex) else node for regex, node in found.items()}, others


def _for_others(terms: list[Term]) -> Node:
    """Returns what these terms ask of a key that they neither name nor match."""
    found = [term.get("additionalProperties") for term in terms if "additionalProperties" in term.keywords]
    for inner, owner in (
        term.get("unevaluatedProperties") for term in terms if "unevaluatedProperties" in term.keywords
    ):
        found += [] if any("additionalProperties" in part.keywords for part in owner.parts) else [inner]
    return joined((), *found)


def _key_regex(key: Shape, text: str | None, rule: Node, validator: Validator) -> str | None:
    """Returns one regex for keys of a shape that match a pattern, since llguidance takes no more than one."""
    regexes = list(key.regexes)
    if text is not None:
        if not (reading := validator.pattern(text).narrow) or reading.unless:
            return None
        regexes += reading.regexes
    regexes = [regex for regex in dict.fromkeys(regexes) if regex not in (GAP, GAP + GAP)]
    if len(regexes) != 1:
        return None if regexes else CHARACTER + repeat(key.least, key.most)
    validator.spend(200)
    may_be_short = key.least and not is_empty(regexes, 0, key.least - 1)
    if not (may_be_short or (key.most < math.inf and not is_empty(regexes, int(key.most) + 1))):
        return regexes[0]
    texts = [text, *(part.get("pattern") for term in rule for part in term.parts)]
    for pattern in map(validator.pattern, filter(None, texts)):
        if (reading := pattern.narrow) and reading.regexes == (regexes[0],):
            return pattern.within(key.least, key.most)
    return None
