"""Rewrites a JSON schema so that every value which its grammar allows is valid, or refuses the schema.

llguidance refuses most keywords that it cannot enforce. This module handles those that it enforces only roughly.
"""

import json
import re
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from itertools import permutations
from typing import Any

from hotloop.core.errors import InputError, brief
from hotloop.structured_output.json_schema import REGEX_PART, Schema, close_objects, is_number, reachable, target
from hotloop.structured_output.overlap import Overlap, Rule

_MAX_TAGS = 8  # required properties that are tried as the tag of a union

# Validators differ on whether these classes are ASCII or Unicode. The wider reading is the safe one to exclude.
_WIDE_CLASSES = {r"\d": r"\p{Nd}", r"\w": r"\p{L}\p{N}_", r"\s": r"\s\x1c-\x1f"}
_OPPOSITES = {name.upper(): f"[^{members}]" for name, members in _WIDE_CLASSES.items()}
_LITERALS = {character: "\\" + character for character in "[&~"}  # in a class, only Rust reads these as operators

# llguidance's formats allow the year 0, the 29th of every February and a 60th second, which date parsers reject.
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"(000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3})"
_DATE = rf"({_YEAR}-((0[13-9]|1[0-2])-\d\d|02-([01]\d|2[0-8]))|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}[Tt]{_TIME}"}


def enforceable(schema: Schema, param: str) -> Schema:
    """A copy that allows no value which the schema forbids. `param` is the field that an error names."""
    root: Schema = json.loads(json.dumps(schema))
    parts = reachable(root)
    try:
        if "draft-03" in str(root.get("$schema")):
            raise InputError("$schema of draft 3 cannot be enforced; use draft 4 or a later one")
        for part in parts:
            _check(part)
        if any("oneOf" in part for part in parts):
            _check_branches(root)
    except InputError as error:
        raise InputError(f"in {param}, {error}", param) from None
    for part in parts:
        _rename_one_of(part)
        _narrow_bounds(part)
        _narrow_patterns(part)
        if not isinstance(part.get("items"), list):  # it then means nothing, but makes llguidance skip prefixItems
            part.pop("additionalItems", None)
    return root


def _check(schema: Schema) -> None:
    step, least, required = (schema.get(keyword) for keyword in ("multipleOf", "minProperties", "required"))
    if isinstance(step, float) and Decimal(step) != Decimal(repr(step)):
        raise InputError(
            f"multipleOf of {step} cannot be enforced, since validators reject some of its multiples in floating "
            "point; ask for an integer in a smaller unit"
        )
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    if isinstance(least, int) and least > len(names) + 1:
        raise InputError(
            f"minProperties of {brief(least)} cannot be enforced, since the model could repeat a key; "
            "list the keys in required"
        )
    values: list[Any] = [schema.get("const"), schema.get("enum")]
    for value in values:  # which grows
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif is_number(value) and not _is_read_exactly(value):
            raise InputError(f"{brief(value)} in const or enum has too many digits to be enforced; use a string")


def _check_branches(root: Schema) -> None:
    """No value that the grammar writes for one branch of a `oneOf` may fit another branch as the client wrote it."""
    closed, overlap = json.loads(json.dumps(root)), Overlap()
    close_objects(closed)
    for given, written in zip(reachable(root), reachable(closed), strict=True):
        branches = given.get("oneOf")
        if not isinstance(branches, list) or _are_tagged(branches, root):
            continue
        siblings = Rule(closed, {keyword: value for keyword, value in written.items() if keyword != "oneOf"})
        for one, other in permutations(range(len(branches)), 2):
            if overlap.exists([siblings, Rule(closed, written["oneOf"][one]), Rule(root, branches[other])]):
                both = f"a value may fit both its branches {one + 1} and {other + 1}"
                raise InputError(
                    f"oneOf cannot be enforced, since {'it is too complex' if overlap.exhausted else both}; "
                    "use anyOf, or give each branch a required property with a const of its own"
                )


def _are_tagged(branches: list[Any], root: Schema) -> bool:
    """Whether each branch has a `const` of its own, or an object's property does. Long unions are of this kind."""

    def differ(schemas: list[Any]) -> bool:
        values = [part.get("const") if isinstance(part, dict) and "$ref" not in part else None for part in schemas]
        return all(isinstance(value, str | int) for value in values) and len(set(values)) == len(values)

    parts = [target(root, b["$ref"]) if isinstance(b, dict) and "$ref" in b else b for b in branches]
    if "draft-04" in str(root.get("$schema")) or not all(isinstance(p, dict) and "$ref" not in p for p in parts):
        return False
    objects = [Rule(root, part) for part in parts if part and part.get("type") == "object"]
    keys = objects[0].get("required", list) if parts and len(objects) == len(parts) else []
    return differ(parts) or any(
        all(key in rule.get("required", list) for rule in objects)
        and differ([r.of_property(key).schema for r in objects])
        for key in keys[:_MAX_TAGS]
        if isinstance(key, str)
    )


def _rename_one_of(schema: Schema) -> None:
    """Its branches exclude each other, so it is the same as `anyOf`. The order of keywords is that of the output."""
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/oneOf(?=/\d)", "/anyOf", reference)
    if "anyOf" not in schema:
        for keyword in list(schema):
            schema["anyOf" if keyword == "oneOf" else keyword] = schema.pop(keyword)
    elif "oneOf" in schema and isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"].append({"anyOf": schema.pop("oneOf")})


def _is_read_exactly(number: float) -> bool:
    """llguidance reads a number's digits into a float64."""
    if isinstance(number, int):
        return abs(number) <= 2**53
    return int("".join(map(str, Decimal(repr(number)).normalize().as_tuple().digits)) or 0) <= 2**53


def _narrow_bounds(schema: Schema) -> None:
    """0.99999999999999999999 is below 1, but a client reads it as 1.

    So a number with an exclusive bound of an ordinary size gets at most nine decimals. Other exclusive bounds, and
    those with too many digits, move inwards to 15 digits.
    """
    stepped = schema.get("type") == "integer" or "multipleOf" in schema
    for keyword, rounding, tightest in ("minimum", ROUND_CEILING, max), ("maximum", ROUND_FLOOR, min):
        context, strict = Context(15, rounding), "exclusive" + keyword.title()
        if schema.get(strict) is True and keyword in schema:  # as draft 4 writes it
            schema[strict] = schema[keyword]
        for name in keyword, strict:
            if is_number(schema.get(name)) and not _is_read_exactly(schema[name]):
                schema[name] = float(context.create_decimal(repr(schema[name])))
        bound = schema.get(strict)
        if stepped or not (is_number(bound) and bound):
            continue
        if 1e-3 <= abs(bound) <= 1e6 and round(bound, 6) == bound:
            schema["multipleOf"] = 1e-9
        else:
            step = context.next_plus if keyword == "minimum" else context.next_minus
            inside = float(step(Decimal(repr(schema.pop(strict)))))
            schema[keyword] = tightest(inside, schema[keyword]) if is_number(schema.get(keyword)) else inside


def _narrow_patterns(schema: Schema) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _portable(schema["pattern"])
    elif isinstance(format := schema.get("format"), str) and format in _CALENDAR:
        schema.setdefault("pattern", _CALENDAR[format])
    keyed = schema.get("patternProperties")
    if isinstance(keyed, dict) and any(re.search(r"\\[dwsDWS]", pattern) for pattern in keyed):
        schema["patternProperties"] = {_portable(pattern): inner for pattern, inner in keyed.items()}
        schema["additionalProperties"] = False  # a key that matches no pattern here might match one in a validator


def _portable(pattern: str) -> str:
    """A pattern for Rust's regex engine that matches only what the given one matches in Python and in JavaScript."""

    def rewritten(found: re.Match[str]) -> str:
        part = found[0]
        if not part.startswith("["):
            return _OPPOSITES.get(part, part)
        changes = _LITERALS | (_WIDE_CLASSES if part.startswith("[^") else _OPPOSITES)
        return "[" + re.sub(r"\\.|.", lambda member: changes.get(member[0], member[0]), part[1:])

    return REGEX_PART.sub(rewritten, pattern)
